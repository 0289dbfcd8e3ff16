# ruff: noqa: RUF009
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from baton.errors import BatonError
from baton.settings.schema.flags import exported, parse, to_argv
from baton.settings.schema.setting import setting
from baton.settings.schema.yaml_file import parse_yaml


@dataclass(frozen=True, kw_only=True)
class Server:
    port: int = setting(80, "Port.", aliases=("--http-port",), env=("A", "B"), maximum=65535)
    share: float = setting(0.5, "Up to 100%.", above=0)
    name: str | None = setting(None, "Name.")
    mode: Literal["kv", "random"] = setting("kv", "Mode.")
    verbose: bool = setting(True, "Talk.", env=("VERBOSE",), exported=True)
    file: Path | None = setting(None, "File.", env=("FILE",), exported=True)
    extra: dict[str, Any] | None = setting(None, "JSON.")
    plugin: tuple[str, ...] = setting((), "Plug-ins.", env=("PLUGINS",))


def from_graph(text, **details):
    return parse(Server, to_argv(Server, parse_yaml(text, "g.yaml"), **details), {})


@pytest.mark.parametrize(
    ("argv", "environ", "port"),
    [
        ([], {}, 80),
        ([], {"B": "2"}, 2),
        ([], {"A": "1", "B": "2"}, 1),
        ([], {"A": " ", "B": "2"}, 2),
        (["--port", ""], {"A": "1"}, 1),
        (["--port", "3"], {"A": "nonsense"}, 3),
        (["--port", "3", "--http-port=4"], {}, 4),
    ],
)
def test_flags_beat_variables_and_empty_means_unset(argv, environ, port):
    assert parse(Server, argv, environ).port == port


@pytest.mark.parametrize("argv", [["--no-verbose"], ["--verbose=off"], ["--verbose", "False"]])
def test_a_switch_can_be_turned_off(argv):
    assert parse(Server, argv, {"VERBOSE": "1"}).verbose is False


def test_a_repeated_flag_collects_its_values_and_replaces_the_variable():
    environ = {"PLUGINS": "x, y"}
    assert parse(Server, [], environ).plugin == ("x", "y")
    assert parse(Server, ["--plugin", "a", "--plugin", "b"], environ).plugin == ("a", "b")


@pytest.mark.parametrize(
    ("argv", "environ", "message"),
    [
        (["--http-port", "x"], {}, "--http-port: expected a whole number, got 'x'"),
        ([], {"B": "1.5"}, "B: expected a whole number"),
        (["--port", "1e999999"], {}, "too large"),
        (["--port", "70000"], {}, "--port: must be at most 65535, got 70000"),
        (["--share", "0"], {}, "must be above 0"),
        (["--share", "nan"], {}, "expected a number"),
        (["--mode", "randm"], {}, "one of kv, random.*did you mean 'random'"),
        ([], {"VERBOSE": "maybe"}, "VERBOSE: expected true or false"),
        (["--extra", "{'a': 1}"], {}, "--extra: not valid JSON at line 1, column 2"),
        (["--extra", '{"a": 1, "a": 2}'], {}, "duplicate key 'a'"),
        (["--extra", '{"a": NaN}'], {}, "NaN is not a number"),
        (["--extra", "[]"], {}, "expected a JSON object"),
        (["--http_port=1"], {}, "unknown flag --http_port; did you mean '--http-port'"),
        (["--ve"], {}, "unknown flag --ve; did you mean '--verbose'"),
        (["--store-kv", "file"], {}, "unknown flag --store-kv; see --help"),
        (["--port"], {}, "expected one argument"),
        (["stray"], {}, "unexpected argument 'stray'"),
    ],
)
def test_bad_input_is_refused_under_the_name_that_the_user_wrote(argv, environ, message):
    with pytest.raises(BatonError, match=message):
        parse(Server, argv, environ)


def test_graph_args_become_the_same_settings():
    text = "http-port: '81'\nname: 1.10\nverbose: no\nextra: {a: {b: 1}}\nplugin: [a, b]\nmode:\n"
    assert from_graph(text) == Server(
        port=81, name="1.10", verbose=False, extra={"a": {"b": 1}}, plugin=("a", "b")
    )


@settings(derandomize=True, deadline=None)
@given(st.text(min_size=1))
@example("--")
@example("--help")
@example("-x y=$(z)\n")
def test_text_in_a_graph_stays_text(text):
    assert parse(Server, to_argv(Server, {"name": text}), {}) == Server(name=text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nprot: 1", "g.yaml:2: unknown key 'prot'; did you mean 'port'"),
        ("--port: 1", "did you mean 'port'"),
        ("help: true", "unknown key 'help'"),
        ("port: true", "g.yaml:1: port: expected a whole number"),
        ("name: [a]", "g.yaml:1: name: expected a single value, got a list"),
        ("plugin: [[a]]", "expected a list of single values"),
    ],
)
def test_bad_graph_args_name_their_line(text, message):
    with pytest.raises(BatonError, match=message):
        from_graph(text)


def test_a_path_in_a_graph_is_looked_for_beside_the_graph_first(tmp_path):
    (tmp_path / "here.yaml").touch()
    assert from_graph("file: here.yaml", folder=tmp_path).file == tmp_path / "here.yaml"
    assert from_graph("file: there.yaml", folder=tmp_path).file == Path("there.yaml")


def test_only_exported_settings_with_a_value_reach_the_environment():
    assert exported(Server(verbose=False)) == {"VERBOSE": "false"}


def test_help_shows_defaults_and_variables(capsys):
    with pytest.raises(SystemExit) as caught:
        parse(Server, ["--help"], {})
    text = " ".join(capsys.readouterr().out.split())
    assert caught.value.code == 0
    assert "Port. (default: 80; env: A, B)" in text
    assert "Up to 100%." in text
