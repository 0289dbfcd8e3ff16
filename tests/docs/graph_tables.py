"""Every key of a graph file, from the models that read one."""

from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from baton.graph.spec.fields import Keys
from baton.graph.spec.schema import GraphKeys
from tests.docs.markdown import codes, sections, table


def graph_keys() -> str:
    return sections(dict(_sections("", GraphKeys)))


def _sections(path: str, keys: type[Keys]) -> Iterator[tuple[str, str]]:
    rows, below = [], []
    fields = {field.alias: field for field in keys.model_fields.values()}
    for key, annotation in keys.own_keys().items():
        field, inner = fields[key], _inner(annotation)
        meaning = field.description or inner.__doc__
        if choices := list(_choices(annotation)):
            meaning += f" It is one of {codes(choices)}."
        default = codes([field.default]) if isinstance(field.default, str | int | float) else ""
        rows.append((f"`{key}`", default, meaning))
        if inner:
            is_named = get_origin(annotation) is dict
            below.append((f"{path}.{key}{'.NAME' if is_named else ''}".lstrip("."), inner))
    text = keys.__doc__
    if keys.settings:
        process = keys.settings.__name__.removesuffix("Settings").lower()
        anchor = {"balance": "balancer"}.get(process, process)
        text += f" [Flags](flags.md#{anchor}) lists them."
    if rows:
        text += "\n\n" + table(("Key", "Default", "Meaning"), rows)
    yield f"`{path}`" if path else "The top level", text
    for each in below:
        yield from _sections(*each)


def _inner(annotation) -> type[Keys] | None:
    for member in (annotation, *get_args(annotation)):
        if not get_origin(member) and isinstance(member, type) and issubclass(member, Keys):
            return member
    return None


def _choices(annotation) -> Iterator[str]:
    for member in (annotation, *get_args(annotation)):
        if get_origin(member) is Literal:
            yield from get_args(member)
