"""`baton doctor` as a whole, with real transfers."""

import json
import re
import socket

import pytest

from baton.runtime.addresses import free_port
from tests.support.graphs import split
from tests.support.processes import run_module
from tests.support.rendering import write_graph

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.slow
def test_a_sound_machine_without_a_gpu_passes(tmp_path):
    graph = write_graph(tmp_path, workers=split())
    done = run_module("baton", "doctor", graph, "--port", free_port(), "--json", env=NO_GPU)
    findings = {each["topic"]: each for each in json.loads(done.stdout)}
    assert done.returncode == 0, done.stdout
    topics = "versions gpus engines graph ports discovery memlock transfer ranks"
    assert " ".join(findings) == topics
    assert findings["ranks"]["status"] == "note"
    assert {tuple(finding) for finding in findings.values()} == {("status", "topic", "text", "fix")}
    assert findings["gpus"]["status"] == "ok"
    speed = re.match(r"([\d.]+) GB/s over \w+/\w+ \(", findings["transfer"]["text"])
    assert float(speed[1]) > 0


@pytest.mark.slow
def test_each_failure_and_a_slow_path_come_with_a_fix(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        graph = write_graph(
            tmp_path,
            env={"UCX_TLS": "tcp"},
            discovery={"etcd": f"http://127.0.0.1:{free_port()}"},
            frontend={"port": port},
            workers={"w": {"role": "aggregated", "gpus": 1}},
        )
        done = run_module("baton", "doctor", graph, env=NO_GPU)
    assert (done.returncode, done.stderr) == (1, "error: 4 checks failed\n")
    for expected in (
        r"failed +gpus +there is no GPU, and w-0 needs one\n +fix: .*nvidia-smi",
        r"failed +graph +.*graph.yaml:\d+: too few GPUs.*\n +fix: \w",
        rf"failed +ports +port {port} .* in use\n +fix: .*`frontend.port`",
        r"failed +discovery +etcd at .*refused\n +fix: start it",
        r"warning +transfer +[\d.]+ GB/s over tcp/lo .*slow path\n +fix: unset UCX_TLS",
    ):
        assert re.search(expected, done.stdout), done.stdout
