"""Programs that import what was released keep working."""

import importlib.util
import inspect
import pkgutil
import typing
from inspect import Parameter
from pathlib import Path

import pytest

from baton import LLM
from tests.support.public import listed

BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_KEYWORD = (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def broken_parameters(released, present):
    """The names of the parameters for which some call of `released` does not fit `present`."""
    parameters = list(present.parameters.values())
    broken = []
    for index, old in enumerate(released.parameters.values()):
        new = present.parameters.get(old.name)
        if old.kind in VARIADIC:
            is_kept = any(parameter.kind == old.kind for parameter in parameters)
        elif new is None:
            is_kept = False
        else:
            is_kept = keeps_default(old, new)
            if old.kind in BY_POSITION:
                is_kept &= new.kind in BY_POSITION and parameters.index(new) == index
            if old.kind in BY_KEYWORD:
                is_kept &= new.kind in BY_KEYWORD
        if not is_kept:
            broken.append(old.name)
    for new in parameters:
        is_required = new.default is Parameter.empty and new.kind not in VARIADIC
        if is_required and new.name not in released.parameters:
            broken.append(new.name)
    return broken


def keeps_default(old, new):
    if old.default is ...:
        return new.default is not Parameter.empty
    return old.default in (Parameter.empty, new.default)


@pytest.mark.parametrize("line", listed("imports.txt"), ids=lambda line: line.partition("(")[0])
def test_a_released_name_is_there_and_takes_the_same_calls(line):
    path, _, parameters = line.partition("(")
    found = pkgutil.resolve_name(path)
    if parameters:
        assert broken_parameters(signature(parameters[:-1]), inspect.signature(found)) == []


@pytest.mark.parametrize(
    ("present", "broken"),
    [
        ("a, b=1, *, c=2, **rest", []),
        ("a=0, b=1, c=3, d=4, **others", []),
        ("x, b=1, *, c=2, **rest", ["a", "x"]),
        ("a, d=0, b=1, *, c=2, **rest", ["b"]),
        ("a, *, b=1, c=2, **rest", ["b"]),
        ("a, /, b=1, *, c=2, **rest", ["a"]),
        ("a, b=5, *, c, d", ["b", "c", "rest", "d"]),
    ],
)
def test_a_change_that_breaks_a_call_is_noticed(present, broken):
    assert broken_parameters(signature("a, b=1, *, c=..., **rest"), signature(present)) == broken


@pytest.mark.parametrize("method", ["generate", "chat", "stream", "stream_chat", "sample"])
def test_a_method_takes_the_released_sampling_options(method):
    (options,) = typing.get_args(typing.get_type_hints(getattr(LLM, method))["sampling"])
    assert typing.get_type_hints(options).keys() >= set(listed("sampling_options.txt"))


@pytest.mark.parametrize("name", listed("modules.txt"))
def test_a_released_module_can_be_run(name):
    spec = importlib.util.find_spec(name)
    if spec.submodule_search_locations:
        spec = importlib.util.find_spec(f"{name}.__main__")
    assert '__name__ == "__main__"' in Path(spec.origin).read_text()
