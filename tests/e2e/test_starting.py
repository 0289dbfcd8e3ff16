"""How a graph starts, and how it fails to."""

import contextlib
import json
import shutil
import signal
import socket
import urllib.error
from pathlib import Path

import openai
import pytest

from baton.engines.builtin.guides import guide_server
from baton.runtime.addresses import free_port
from tests.support.gateways import GatewayClient
from tests.support.graphs import READY, Graph, group, http_get, running_graph, split
from tests.support.processes import Running, run_module, wait_until, wait_until_gone


def error_of(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stdout + result.stderr
    return result.stderr.splitlines()[-1]


def check_refusals_without_a_gateway(graph, port, model):
    for name, fields in {"worker": {"prompt": [999999]}, "frontend": {"temperature": 9}}.items():
        body = {"model": model, "prompt": "a"} | fields
        GatewayClient(port, None).post("/v1/completions", body, {"x-request-id": name})
        graph.wait_for_output(f"x_request_id={name}\n")
    of_worker, of_frontend = [line for line in graph.output.splitlines() if "request_id" in line]
    assert 'INFO Refused a request: status=400 reason="the prompt has token id 999999' in of_worker
    assert "INFO Refused a request: status=400" in of_frontend
    assert "ERROR" not in graph.output and graph.output.count("999999;") == 1


def test_graphs_on_two_ports_coexist_and_ps_finds_them(tiny_model, tmp_path):
    env, ports = {"TMPDIR": tmp_path}, [free_port(), free_port()]

    def up(port, *more):
        return Running("baton", "up", "agg", "--model", tiny_model, "--port", port, *more, env=env)

    with up(ports[0]) as first, up(ports[1], "--set=gateway=off") as second:
        for graph, port in zip((first, second), ports, strict=True):
            graph.wait_for_output(f"{READY} http://127.0.0.1:{port}\n")
            instances = json.loads(http_get(f"http://127.0.0.1:{port}/health"))["instances"]
            assert len({instance["instance_id"] for instance in instances}) == 1
        assert ["frontend-gateway" in graph.output for graph in (first, second)] == [True, False]
        check_refusals_without_a_gateway(second, ports[1], tiny_model)
        assert f"port-{ports[1]}" in error_of(run_module("baton", "ps", env=env))
        assert second.stop(signal.SIGINT) == 0
        table = run_module("baton", "ps", env=env).stdout.splitlines()
        assert [line.split()[0] for line in table] == ["NAME", "frontend", "worker-0"]
        assert f":{ports[0]}/metrics" in table[1]


def test_a_state_directory_in_use_is_refused(tiny_graph):
    flags = ("--port", free_port(), "--state-dir", tiny_graph.state_dir)
    assert "another graph is running" in error_of(run_module("baton", "up", "agg", *flags))
    assert {member.state for member in tiny_graph.members().values()} == {"ready"}


@pytest.mark.parametrize("command", [("baton", "up", "agg"), ("baton.frontend",)])
def test_a_taken_port_is_named(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_module(*command, "--port", port, "--state-dir", tmp_path)
    assert f"port {port} on 127.0.0.1 is already in use" in error_of(result)


@pytest.mark.parametrize("command", [("baton", "up", "agg"), ("worker",)])
def test_an_unknown_model_is_named(command, tmp_path):
    env = {"HF_HUB_OFFLINE": 1}
    flags = ("--port", free_port()) if "up" in command else ()
    result = run_module(*command, *flags, "--model", "no/model", "--state-dir", tmp_path, env=env)
    assert "'no/model' is not a folder, and cannot be fetched" in error_of(result)


def test_a_worker_that_dies_at_start_ends_the_run_with_its_cause(tiny_model, tmp_path):
    model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    (model / "model.safetensors").unlink()
    with Graph(tmp_path, model, split()) as graph:
        graph.wait_for_output("Listening at")
        family = graph.family()
        assert graph.wait() == 1
        wait_until_gone(family)
    assert "model.safetensors" in graph.output.splitlines()[-1]
    last = run_module("baton", "logs", "-n", 1, "--state-dir", graph.state_dir).stdout
    assert last.endswith(f"| {graph.output.splitlines()[-1]}\n")
    assert "Traceback" not in graph.output


def test_a_signal_during_the_start_stops_everything(tiny_model, tmp_path):
    with Graph(tmp_path, tiny_model, split()) as graph:
        wait_until(lambda: len(graph.family()) >= 7, "both engines to begin loading")
        family = graph.family()
        assert graph.stop(signal.SIGINT) == 0
        wait_until_gone(family)
    assert "Traceback" not in graph.output


def test_a_workers_flags_take_effect(tiny_model, tmp_path):
    model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    (model / "tokenizer.json").unlink()
    (model / "generation_config.json").write_text('{"top_k": 1, "eos_token_id": 2}')
    (tmp_path / "chat.jinja").write_text("{{ messages[0]['content'] }}!")
    args = {
        "served-model-name": "my model",
        "tokenizer": tiny_model,
        "custom-jinja-template": "chat.jinja",
        "endpoint-types": "chat",
        "namespace": "elsewhere",
        "engine-client": "in-process",
        "health-check-payload": {"token_ids": [7, 8]},
    }
    workers = split(args) | {"decode": group("decode", args | {"dump-config-to": f"{tmp_path}/d"})}
    env = {"DYN_HEALTH_CHECK_ENABLED": "true", "DYN_CANARY_WAIT_TIME": 1}
    with running_graph(tmp_path, model, workers, env=env) as graph:
        for name in ("prefill-0", "decode-0"):
            wait_until(lambda name=name: is_healthy(graph, name), f"{name}'s health check")
            counters = [s for s in graph.metrics(name).samples if is_baton_counter(s.name)]
            assert {sample.value for sample in counters} == {0}, "no check counts as traffic"
            (child,) = graph.process_of(name).children()
            assert guide_server.__name__ in child.cmdline(), "the engine has no process of its own"
        graph.wait_until_idle()

        answers = [graph.chat("abc", model="my model", temperature=2, max_tokens=8) for _ in "12"]
        assert answers[0].usage.prompt_tokens == len("abc!")
        assert answers[0].choices[0].message == answers[1].choices[0].message, "top_k is 1"
        with pytest.raises(openai.NotFoundError):
            graph.complete("abc", model="my model")
        assert "dyn://elsewhere.backend.generate" in http_get(f"{graph.url}/health")
        load = ("--prompts=chat", "--requests=1", "--input-tokens=9", "--output-tokens=1")
        bench = run_module("baton", "bench", *load, "--state-dir", graph.state_dir)
        assert bench.returncode == 0, bench.stderr
        assert json.loads((tmp_path / "d").read_text())["role"] == "decode"
        assert graph.stop() == 0


def is_healthy(graph, name):
    with contextlib.suppress(urllib.error.HTTPError):
        return http_get(graph.members()[name].metrics_url.replace("/metrics", "/health"))


def is_baton_counter(name):
    return name.startswith("baton_") and name.endswith("_total")
