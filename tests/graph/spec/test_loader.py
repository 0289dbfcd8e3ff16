import re
import subprocess
import sys

import pytest

from baton.errors import BatonError
from baton.graph.spec.loader import find_graph, read_graph, shipped_graphs

HEAD = "model: m\nworkers:\n"


def read(tmp_path, text):
    (tmp_path / "g.yaml").write_text(text)
    return read_graph(tmp_path / "g.yaml")


def test_a_group_keeps_its_values_as_written(tmp_path):
    group = "{role: decode, replicas: '2', args: {max-batch-size: 8}, env: {V: 1.10, W: no}}"
    graph = read(tmp_path, f"frontend: {{port: 9}}\n{HEAD}  d: {group}\n")
    (decode,) = graph.groups
    assert (graph.name, graph.frontend_argv) == ("g", ("--port=9",))
    assert (decode.replicas, decode.restart) == (2, "on-failure")
    assert (decode.argv, decode.env) == (("--max-batch-size=8",), {"V": "1.10", "W": "no"})


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("modle: m", r":1: unknown key 'modle'.*model"),
        ("model: [m]", ":1: model: expected a single value"),
        ("model: m\nworkers: [a]", ":2: workers: expected 'key: value'"),
        ("frontend: {port: 70000}", ":1: port"),
        ("", "no worker could answer"),
        (HEAD + "  p: {role: prefill}", ":2: workers: no worker could answer"),
        (HEAD + "  d: {role: decode, replicas: 0}", "no worker could answer"),
        (
            HEAD + "  d: {role: decode}\nnodes: {a: {}}\nenv: {ETCD_ENDPOINTS: 'e:1'}",
            ":5: ETCD_ENDPOINTS: .*`discovery.etcd`",
        ),
        (HEAD + "  d: {}", ":3: d: the group needs a role"),
        (HEAD + "  d/e: {role: decode}", ":3: d/e: a group's name"),
        (HEAD + "  d: {role: decoder}", ":3: role: .*'decoder'"),
        (HEAD + "  d: {role: decode, replica: 2}", ":3: unknown key 'replica'.*replicas"),
        (HEAD + "  d:\n    replics: 2", ":4: unknown key 'replics'; did you mean 'replicas'"),
        (HEAD + "  d: {role: decode, replicas: -1}", ":3: replicas: expected 0 to 256"),
        (HEAD + "  d: {role: decode, replicas: many}", ":3: replicas: expected a whole"),
        (HEAD + "  d: {role: decode, restart: sometimes}", ":3: restart: expected one of"),
        (HEAD + "  d: {role: decode, args: {max-batch: 1}}", ":3: unknown key.*max-batch-size"),
        (HEAD + "  d: {role: decode, args: {model: x}}", ":3: model: this cannot be set here"),
        (HEAD + "  d: {role: decode, env: {A=B: 1}}", ":3: A=B: this is not the name"),
        (HEAD + '  d: {role: decode, env: {A: "\\0"}}', ":3: A: a value cannot hold a NUL"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, error):
    with pytest.raises(BatonError, match=error):
        read(tmp_path, text)


def test_one_run_names_every_mistake_in_the_order_of_the_file(tmp_path):
    group = "  d:\n    gpus: x\n    args: {dtype: x}\n    role: x\n    rol: x\n    node: x\n"
    with pytest.raises(BatonError) as caught:
        read(tmp_path, f"start-seconds: x\nworkers:\n{group}name: []")
    assert re.findall(r"g.yaml:(\d)", str(caught.value)) == list("1456798")


def test_the_commands_help_does_not_load_pydantic():
    command = [sys.executable, "-X", "importtime", "-m", "baton", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "argparse" in imports
    assert "pydantic" not in imports


def test_shipped_graphs_are_found_by_name_and_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agg").mkdir()
    assert {"agg", "disagg"} <= set(shipped_graphs())
    for name in shipped_graphs():
        assert read_graph(find_graph(name)).name == name
    with pytest.raises(BatonError, match=r"'disag' is neither.*disagg"):
        find_graph("disag")
