"""Graph and engine files that were written for the release keep their meaning."""

import json
import re

import pytest
import yaml

from baton import BatonError
from tests.support.processes import run_module
from tests.support.public import PUBLIC, graph_commands, listed, open_graph

FILES = PUBLIC / "files"
OUTCOMES = yaml.safe_load((FILES / "outcomes.yaml").read_text())


def stored(pattern):
    return sorted(str(path.relative_to(FILES)) for path in FILES.glob(pattern))


def graph_with(folder, line):
    keys, value = line.split(" | ")
    workers = {"d": {"role": "decode"}, "w": {"role": "decode"}}
    graph = section = {"model": "m", "nodes": {"a": {}}, "workers": workers}
    *parents, last = keys.split(".")
    for key in parents:
        section = section.setdefault(key, {})
    section[last] = yaml.safe_load(value)
    (folder / "graph.yaml").write_text(yaml.safe_dump(graph))
    return folder / "graph.yaml"


def test_every_released_graph_key_is_accepted(tmp_path):
    def refusal(line):
        try:
            open_graph(graph_with(tmp_path, line))
        except BatonError as error:
            return str(error)

    assert {line: error for line in listed("graph_keys.txt") if (error := refusal(line))} == {}
    assert "no-such-key" in refusal("workers.w.args.no-such-key | 1")


@pytest.mark.parametrize("name", stored("graphs/*"))
def test_a_stored_graph_starts_the_same_processes_however_it_was_saved(name, tmp_path):
    text = (FILES / name).read_text()
    environ = dict.fromkeys(re.findall(r"\$\{(\w+)\}", text), "10.0.0.9")
    path = tmp_path / "graph.yaml"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for newline in ("\n", "\r\n"):
            path.write_text(text, encoding, newline=newline)
            commands = graph_commands(path, environ)
            lines = {process: " ".join(words) for process, words in commands.items()}
            assert lines == OUTCOMES[name], (encoding, newline)


@pytest.mark.parametrize("name", stored("engines/*/*"))
def test_a_stored_engine_file_gives_the_same_arguments(name):
    path = FILES / name
    flags = (f"--disaggregation-mode={path.stem}", f"--extra-engine-args={path}")
    result = run_module("worker", "--model=m", "--engine=trtllm", "--dry-run", *flags)
    assert result.returncode == 0, result.stderr
    arguments = json.loads(result.stdout)["engine_args"]
    assert {key: arguments[key] for key in OUTCOMES[name]} == OUTCOMES[name]
