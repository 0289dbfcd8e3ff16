"""Whatever a file holds, a command gives its result or a clear error, and never a traceback."""

import argparse
import contextlib
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from baton.bench.workloads.trace import Replay
from baton.errors import BatonError
from baton.graph.spec import schema
from baton.graph.spec.loader import MAX_PROBLEMS, parse_graph
from baton.runtime.lifecycle import exit_status
from baton.settings.dump import dump_json
from baton.settings.engine_args.entries import flatten
from baton.settings.engine_args.keywords import load_keywords
from baton.settings.resolve import resolve
from baton.settings.schema.flags import graph_keys

GRAPH = "model: org/model\nworkers: {w: {role: aggregated}}\n"
# As they would be typed: `\0` is an escape in the file.
TYPED = r"""
    "\ud800" "\udc80" "a\0b" "\U00110000" "é" "\ud83d\ude00" "@\0" "~\0" "@é" "\n" "²"
    "${A}" "${" "http://[" "http://a:b" "dyn://" "-" "." "/" "" "{\"a\":\"\\ud800\"}"
    null true 0 -1 2 0.5 1e99 "1e999" "nan" [] {} [[1]] [null] {"a":1} {"1":[]}
"""
ODD = [
    *TYPED.split(),
    "9" * 400,
    f'"{"a" * 5000}"',
    f'"@{"a" * 5000}"',
]
FLAG_SECTIONS = {
    "frontend": schema.FrontendKeys,
    "gateway": schema.GatewayKeys,
    "balance": schema.BalanceKeys,
}
GRAPH_KEYS = [
    *((key,) for key in schema.GraphKeys.own_keys()),
    *(("workers", "w", key) for key in schema.GroupKeys.own_keys()),
    *(("nodes", "n", key) for key in schema.NodeKeys.own_keys()),
    *(("discovery", server, key) for server in ("etcd", "nats") for key in ("address", "node")),
    *(
        ("workers", "w", "args", key)
        for key in [*graph_keys(schema.ArgsKeys.settings), "trtllm.a.b"]
    ),
    *(
        (name, key)
        for name, keys in FLAG_SECTIONS.items()
        for key in [*keys.own_keys(), *graph_keys(keys.settings)]
    ),
    *(("env", name) for name in ("A", "HF_TOKEN", "DYN_SYSTEM_PORT", "ETCD_ENDPOINTS")),
    ("secrets", "A"),
]
ENGINE_KEYS = [entry.path for entry in flatten(load_keywords(None), "")] + [("model_path",)]
COMMANDS = [("check",), *(("render", "--to", to) for to in ("slurm", "dynamo", "kubernetes"))]

seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
values = st.sampled_from(ODD) | st.text(max_size=8) | st.text(max_size=8).map(json.dumps)


def with_value(tree, path, value):
    """JSON text of `tree`, with the text `value` at `path`."""
    section = tree
    for key in path[:-1]:
        section = section.setdefault(key, {})
    section[path[-1]] = "VALUE"
    return json.dumps(tree).replace('"VALUE"', value)


def baton(name, *words):
    command, parser = importlib.import_module(f"baton.cli.{name}"), argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args(words, argparse.Namespace(state_dir=None)))


def dry_run(*flags, engine="trtllm"):
    return dump_json(resolve(["--dry-run", "--engine", engine, *flags], {}), {})


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("baton.settings.engine_choice._is_installed", lambda: False)

    def write(text):
        (tmp_path / "f").write_text(text, encoding="utf-8")
        return str(tmp_path / "f")

    return write


@pytest.fixture
def status_of(monkeypatch):
    """`exit_status`, which lets through whatever would be a traceback."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return exit_status


@seeded
@example(("model",), r'"\udc80"', COMMANDS[-1])
@given(st.sampled_from(GRAPH_KEYS), values, st.sampled_from(COMMANDS))
def test_any_value_in_a_graph(file, status_of, path, value, command):
    graph = {"model": "org/model", "image": "i", "workers": {"w": {"role": "aggregated"}}}
    written = file(with_value(graph, path, value))
    assert status_of(lambda: baton(*command, written)) in (0, 1)


@seeded
@example(("dtype",), r'"\udc80"', "builtin", False)
@given(st.sampled_from(ENGINE_KEYS), values, st.sampled_from(["builtin", "trtllm"]), st.booleans())
def test_any_value_in_an_engine_file(file, status_of, path, value, engine, as_json):
    flag = "--override-engine-args=@" if as_json else "--extra-engine-args="
    flag += file(with_value({}, path, value))
    assert status_of(lambda: json.loads(dry_run("--model=m", flag, engine=engine))) in (0, 1)


@seeded
@given(st.integers(0, 3), values | st.text("0123456789:-+.,TZe APM", max_size=30), st.booleans())
def test_any_value_in_a_trace(file, tmp_path, column, value, as_json):
    first = {"timestamp": 0, "input_length": 9, "output_length": 2, "hash_ids": [1]}
    if as_json:
        file(f"{json.dumps(first)}\n{with_value(dict(first), [list(first)[column]], value)}")
    else:
        cells = ["2024-05-10 18:15:46", "9", "2", "1"]
        odd = [*cells[:column], value, *cells[column + 1 :]]
        file("\n".join(map(",".join, (first, cells, odd))))
    with contextlib.suppress(BatonError):
        assert all(0 <= call.arrival < 1e10 for call in Replay(trace=tmp_path / "f").sample(0))


def many(template, count):
    return "{" + ", ".join(template.format(n) for n in range(count)) + "}"


@pytest.mark.parametrize(
    ("text", "sets", "message"),
    [
        (f"x-a: &a {'a' * 10**5}\nx-b: [{'*a, ' * 50_000}]", [], "g:2: .* more than 4 MiB of text"),
        (f"x-a: &a {{k: {'a' * 10**5}}}\nx-b: [{'{<<: *a}, ' * 99}]", [], "g:2: .* 4 MiB of text"),
        (f"name: {'${BIG}' * 50_000}", [], "g:1: with its variables and --set, .* 4 MiB of text"),
        (GRAPH, [f"env.A{n}={'a' * 10**5}" for n in range(50)], "--set env.A41: .* 4 MiB of text"),
        (GRAPH, ["a." * 2000 + "a=1"], "nested more than 50 levels"),
        (f"? {'k' * 1025}\n: 1", [], "g:1: a key has more than 1,024 characters"),
        (r'name: "\ud800"', [], r"g:1: \\ud800 is only half of a character"),
        (r'name: "\U00110000"', [], "g:1: not valid YAML: an escape"),
        (r'name: "a\0"', [], "g:1: name: a value cannot hold a NUL"),
        (many("k{}: 1", 2 * MAX_PROBLEMS), [], "'k99'.*\ng: stopped after 100 mistakes$"),
        ("workers: " + many("w{}: {{role: decode}}", 257), [], "at most 256 groups"),
        ("workers: " + many("w{}: {{role: decode, replicas: 256}}", 5), [], "1,024 workers"),
        ("workers: " + many("w{0}: {{env: {{HF_TOKEN: v{0}}}}}", 9000), [], "at most 256 groups"),
        ("nodes: " + many("n{}: ", 1025), [], "at most 1,024 nodes"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.slow
def test_a_graph_past_a_limit_is_refused(text, sets, message):
    with pytest.raises(BatonError, match=message):
        parse_graph(text, Path("g"), {"BIG": "a" * 10**5}, sets)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--override-engine-args=" + '{"a":' * 400 + "1" + "}" * 400, "more than 50 levels"),
        ("--override-engine-args=" + json.dumps({"a": [0] * 200_000}), "200,000 values"),
        ("--override-engine-args=" + json.dumps({"a" * 1025: 0}), "1,024 characters"),
        (r'--override-engine-args={"a": "\ud800"}', "half of a character"),
        ("--override-engine-args=@a\0", "cannot name a file"),
        ("--trtllm.lora_config" + ".a" * 2000 + "=1", "more than 50 levels"),
    ],
    ids=lambda value: value[-20:].strip("\0"),
)
def test_engine_arguments_past_a_limit_are_refused(flag, message):
    with pytest.raises(BatonError, match=message):
        dry_run("--model=m", flag)


def test_a_path_that_is_too_long_to_look_at_is_named(status_of, capsys):
    assert status_of(lambda: dry_run("--model=m", "--custom-jinja-template=" + "a" * 256)) == 1
    assert "a' is too long" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("time", "message"),
    [("1e300", "over 100 years after"), (f'"{"1 " * 501}"', "up to 1,000"), ("[1]", "one value")],
    ids=["late", "long", "list"],
)
def test_a_trace_past_a_limit_is_refused(file, tmp_path, time, message):
    row = '{"timestamp": %s, "input_length": 1, "output_length": 1}\n'
    file(row % 0 + row % time)
    with pytest.raises(BatonError, match=f"f:2: .*{message}"):
        Replay(trace=tmp_path / "f").sample(0)


def test_a_trace_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("baton.bench.workloads.trace_file.MAX_BYTES", 1 << 20)
    with pytest.raises(BatonError, match="over the limit"):
        Replay(trace=Path("/dev/zero")).sample(0)


def test_an_emoji_that_json_wrote_as_two_escapes_is_one_character(file, capsys):
    baton("check", file(f"name: {json.dumps('a😀')}\n{GRAPH}"))
    assert "The graph a😀 is valid" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "shown"), [("check", r"graph caf\xe9 is valid"), ("render --to slurm", "café")]
)
def test_an_accented_name_in_an_ascii_locale(file, command, shown):
    graph = f"name: café\nnodes: {{n: {{workdir: /café}}}}\n{GRAPH}"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    words = [sys.executable, "-m", "baton", *command.split(), file(graph)]
    done = subprocess.run(words, env=os.environ | ascii_only, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert shown in done.stdout.decode()
