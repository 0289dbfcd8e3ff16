"""A worker that spans two nodes, under the real `mpirun` and through real ssh servers."""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from baton.errors import BatonError
from baton.graph.supervisor.discovery_servers import cluster_variables
from baton.runtime.process import Process
from baton.settings import engine_choice
from tests.support.clusters import ssh_servers
from tests.support.networks import ADDRESSES, Network
from tests.support.plans import by_name, plan_of
from tests.support.programs import program

# In place of TensorRT-LLM's launcher, it records what each rank was started with.
LAUNCHER = """#!/usr/bin/env python3
import json, os, pathlib, sys
import psutil
folder = pathlib.Path(sys.argv[0]).parent
commands = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
rank = dict(env=dict(os.environ), argv=sys.argv[1:], cwd=os.getcwd(), commands=commands)
(folder / f"rank-{os.environ['OMPI_COMM_WORLD_RANK']}.json").write_text(json.dumps(rank))
"""
GRAPH = """
    env: {{A: graph, B: graph, C: graph, AWKWARD: "${{ODD}}"}}
    nodes:
      a:
        address: {prefill}
        env: {{B: a, ONLY_A: a, CUDA_VISIBLE_DEVICES: "4,5", NCCL_IB_HCA: mlx5_a}}
      b:
        address: {decode}
        gpus: 2
        env: {{B: b, C: b, B_TOKEN: "${{NODE_TOKEN}}", {more}}}
        {keys}
    workers:
      d: {{role: decode, nodes: [a, b], nodes-per-worker: 2, gpus: 4, env: {{C: group}}}}
"""
EXPORTED = {
    "LD_LIBRARY_PATH": "/some/libraries",
    "PYTHONPATH": "/some/modules",
    "HF_HOME": "/some/models",
    "HF_TOKEN": "hf_exported_secret",
    "NCCL_IB_HCA": "mlx5_any",
    "TRITON_PTXAS_PATH": "/some/ptxas",
    "TLLM_LOG_LEVEL": "INFO",
}
ODD = "a 'b' \"c\"; $(d) : e=f\ng é"
OWN = {"ODD": ODD, "NODE_TOKEN": "the_nodes_secret", "UNRELATED": "stays"}


@pytest.fixture(autouse=True)
def with_trtllm(monkeypatch):
    found = engine_choice.Installation(version="1", gpus=2)
    monkeypatch.setattr(engine_choice, "probe", lambda _: found)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    program("mpirun", "openmpi-bin")
    with (
        contextlib.closing(Network()) as network,
        ssh_servers(network, tmp_path_factory.mktemp("ssh")) as options,
    ):
        yield network, options


@pytest.fixture
def run_ranks(cluster, tmp_path):
    network, ssh_options = cluster
    launcher = tmp_path / "trtllm-llmapi-launch"
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)

    async def run(launch, environ):
        lines = []
        process = await Process.start(launch.command, launch.environ(environ), lines.append)
        try:
            await asyncio.wait_for(process.cause(), 60)
        finally:
            process.kill()
        return await process.wait(), "\n".join(lines)

    def start(more="", keys="", exported=None, addresses=ADDRESSES):
        """Gives each rank's record, or the output of a launch that failed."""
        environ = EXPORTED | OWN | (exported or {})
        environ["HOME"] = str(Path.home())
        environ["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        for name in ("OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args"):
            environ[name] = " ".join(ssh_options)
        text = GRAPH.format(more=more, keys=keys, **addresses)
        with network.on("prefill"):
            plan = plan_of(text, environ, gpus="45", node="a")
            status, output = asyncio.run(
                run(by_name(plan)["d-0"], cluster_variables(plan, environ))
            )
        if status:
            raise BatonError(output)
        return [json.loads((tmp_path / f"rank-{n}.json").read_text()) for n in range(4)]

    return start


def values(ranks, name):
    return [rank["env"].get(name) for rank in ranks]


def first_devices(ranks):
    """This machine's RDMA ports, if it has any, follow a node's network device."""
    return [devices.split(",")[0] for devices in values(ranks, "UCX_NET_DEVICES")]


def test_each_rank_gets_the_variables_of_its_own_node(run_ranks):
    ranks = run_ranks(exported={"UCX_NET_DEVICES": "mlx5_0:1"})
    assert ranks[0]["argv"][:4] == [sys.executable, "-P", "-m", "worker"]
    assert ranks[0]["argv"][-1] == "--gpus-per-node=2"
    assert values(ranks, "OMPI_COMM_WORLD_LOCAL_RANK") == ["0", "1", "0", "1"]
    for name, value in (EXPORTED | {"A": "graph", "C": "group", "AWKWARD": ODD}).items():
        if name != "NCCL_IB_HCA":
            assert values(ranks, name) == [value] * 4, name
    per_node = {
        "B": ("a", "b"),
        "ONLY_A": ("a", None),
        "CUDA_VISIBLE_DEVICES": ("4,5", None),
        "NCCL_IB_HCA": ("mlx5_a", "mlx5_any"),
        "B_TOKEN": (None, "the_nodes_secret"),
        "UNRELATED": ("stays", None),
    }
    for name, (first, second) in per_node.items():
        assert values(ranks, name) == [first, first, second, second], name
    assert first_devices(ranks) == ["mlx5_0:1", "mlx5_0:1", "eth0", "eth0"]
    commands = json.dumps([rank["commands"] for rank in ranks])
    assert "mpirun" in commands or "prterun" in commands
    assert "hf_exported_secret" not in commands and "the_nodes_secret" not in commands


def test_a_node_has_its_own_devices_interpreter_and_folder(run_ranks, tmp_path):
    python = tmp_path / "its python"
    python.write_text(f'#!/bin/sh\nSTARTED_BY=own exec {sys.executable} "$@"')
    python.chmod(0o755)
    from_home = f"~/{os.path.relpath(python, Path.home())}"
    keys = f"python: {from_home}\n        workdir: {tmp_path}"
    ranks = run_ranks("UCX_NET_DEVICES: 'mlx5_7:1'", keys)
    assert first_devices(ranks) == ["eth0", "eth0", "mlx5_7:1", "mlx5_7:1"]
    assert values(ranks, "STARTED_BY") == [None, None, "own", "own"]
    assert [rank["cwd"] for rank in ranks] == [str(Path.cwd())] * 2 + [str(tmp_path)] * 2


def test_ranks_that_inherit_the_first_nodes_variables_lose_them(run_ranks):
    """They do under Slurm, and here, where the second node is the same machine."""
    addresses = dict.fromkeys(ADDRESSES, ADDRESSES["prefill"])
    ranks = run_ranks(exported={"ONLY_A": "before"}, addresses=addresses)
    assert values(ranks, "UNRELATED") == ["stays"] * 4
    assert values(ranks, "ONLY_A") == ["a", "a", "before", "before"]
    assert values(ranks, "CUDA_VISIBLE_DEVICES") == ["4,5", "4,5", None, None]


@pytest.mark.slow
def test_a_rank_that_cannot_start_names_its_node_and_the_cause(run_ranks):
    with pytest.raises(BatonError, match="error: b: cannot run trtllm-llmapi-launch: No such"):
        run_ranks("PATH: /nowhere")


def test_the_first_node_must_know_the_secrets_of_the_others():
    text = GRAPH.format(more="", keys="", **ADDRESSES)
    with pytest.raises(BatonError, match="the variable NODE_TOKEN is not set"):
        plan_of(text, {"ODD": ""}, gpus="45", node="a")
    assert "the_nodes_secret" not in repr(plan_of(text, OWN, gpus="45", node="a").local_launches)
