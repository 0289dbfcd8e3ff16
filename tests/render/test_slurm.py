"""The sbatch script, read and then run on a real Slurm."""

import resource
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from baton.graph.spec.loader import shipped_graphs
from tests.support.graphs import ENDLESS, LETTERS, READY, group, openai_client, unsplit
from tests.support.processes import wait_until_gone
from tests.support.programs import program
from tests.support.rendering import AWKWARD, render, write_graph
from tests.support.slurm import HOSTS, running_slurm

SECRET = "hunter2-hunter2"
OPEN = "--set=frontend.host=0.0.0.0"


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as cluster:
        yield cluster


@pytest.fixture
def low_memory_lock_limit():
    """As on a login node. Gives the hard limit, which is also that of the cluster's hosts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, hard))
    yield hard
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))


def options(script):
    return [line.split()[1] for line in script.splitlines() if line.startswith("#SBATCH")]


def script_for(graph, *flags):
    path = graph.with_suffix(".sbatch")
    path.write_text(render(graph, "slurm", *flags).text)
    return path


def running(slurm, word):
    return [each for each in slurm.processes() if word in command_of(each)]


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def environ_of(process):
    """psutil's own would turn CRLF into LF."""
    entries = Path(f"/proc/{process.pid}/environ").read_bytes().decode().split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


@pytest.mark.quick
def test_scripts_pass_shellcheck(tmp_path):
    nodes = {"a": {"python": f"~/{AWKWARD}", "workdir": AWKWARD}, "b": {}}
    odd = write_graph(tmp_path, model=AWKWARD, nodes=nodes, env={"X_KEY": "k"}, workers=unsplit())
    scripts = [tmp_path / f"{name}.sh" for name in ("odd", "disagg", "multinode")]
    for script, graph in zip(scripts, (odd, "disagg", "multinode"), strict=True):
        script.write_text(render(graph, "slurm").text)
    shellcheck = Path(sys.executable).with_name("shellcheck")
    checked = subprocess.run([shellcheck, *scripts], capture_output=True, text=True)
    assert (checked.returncode, checked.stdout) == (0, "")


@pytest.mark.parametrize("name", shipped_graphs())
@pytest.mark.quick
def test_a_shipped_graph_asks_for_a_host_for_each_node_and_only_the_gpus_it_states(name):
    asked = options(render(name, "slurm").text)
    assert f"--nodes={3 if name == 'multinode' else 1}" in asked
    gpus = ["--gres=gpu:8"] if name == "llama_70b" else []
    assert [each for each in asked if "gres" in each] == gpus


@pytest.mark.parametrize(
    ("nodes", "keys", "gpus"),
    [
        (None, {"gpus": 2, "replicas": 3}, 6),
        ({"a": {}, "b": {}}, {"gpus": 2, "replicas": 3}, 4),
        ({"a": {"gpus": 0}, "b": {"gpus": 8}}, {}, 8),
        ({"a": {}, "b": {}}, {"gpus": 16, "nodes": ["a", "b"], "nodes-per-worker": 2}, 8),
    ],
)
@pytest.mark.quick
def test_each_host_gets_the_gpus_of_the_fullest_node(tmp_path, nodes, keys, gpus):
    graph = write_graph(tmp_path, nodes=nodes, workers={"w": {"role": "aggregated"} | keys})
    assert f"--gres=gpu:{gpus}" in options(render(graph, "slurm").text)


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.quick
def test_a_job_with_mpi_ranks_is_told_how_to_stop(tmp_path, gpus):
    graph = write_graph(tmp_path, workers={"w": {"role": "aggregated", "gpus": gpus}})
    assert ("--signal=USR1" in render(graph, "slurm").notes) == (gpus > 1)


@pytest.mark.quick
def test_a_json_file_is_found_beside_the_graph_and_named_in_full(tmp_path):
    (tmp_path / "more.json").write_text('{"max_batch_size": 3}')
    graph = write_graph(tmp_path, workers=unsplit({"override-engine-args": "@more.json"}))
    assert f'"@{tmp_path}/more.json"' in render(graph, "slurm").text


@pytest.mark.quick
def test_a_name_adds_no_option(tmp_path):
    graph = write_graph(tmp_path, name="x --mail-user=a\n#SBATCH --nice", workers=unsplit())
    rendered = render(graph, "slurm").text
    assert [each.partition("=")[0] for each in options(rendered)] == [
        *("--job-name", "--nodes", "--exclusive", "--mem", "--signal")
    ]
    assert all(len(line.split()) == 2 for line in rendered.splitlines() if line[:7] == "#SBATCH")


def test_three_nodes_on_two_hosts_answer_and_drain_on_scancel(slurm, tmp_path, tiny_model):
    program("etcd", "etcd-server")
    shutil.copytree(tiny_model, tmp_path / AWKWARD)
    (tmp_path / "engine $(args).yaml").write_text("max_batch_size: 3")
    args = {"extra-engine-args": "engine $(args).yaml"}
    graph = write_graph(
        tmp_path,
        model=AWKWARD,
        env={"NOTE": f"{AWKWARD}\r\n", "MY_TOKEN": SECRET},
        nodes={name: {"address": "unused.invalid"} for name in ("head", "left", "right")},
        workers={
            "prefill": group("prefill", node="left"),
            "decode": group("decode", args, node="right"),
        },
    )
    script = script_for(graph, OPEN)
    assert SECRET not in script.read_text()
    with slurm.submit(script, "--nodes=2", env={"MY_TOKEN": SECRET}) as job:
        job.wait_for_output(READY, 3)
        everyone = running(slurm, "-m")
        assert not [each for each in slurm.processes() if SECRET in " ".join(command_of(each))]
        for role, host in ("prefill", "oak2"), ("decode", "oak1"):
            [worker] = running(slurm, f"--disaggregation-mode={role}")
            environ = environ_of(worker)
            assert f"--model={tmp_path / AWKWARD}" in worker.cmdline()
            assert (environ["NOTE"], environ["MY_TOKEN"]) == (f"{AWKWARD}\r\n", SECRET)
            assert (environ["SLURMD_NODENAME"], environ["DYN_TCP_RPC_HOST"]) == (host, HOSTS[host])
        assert not (slurm.folder / "owned").exists()

        client = openai_client(f"http://{HOSTS['oak1']}:8000")
        request = {"model": AWKWARD, "prompt": "hello " * 20, "temperature": 0}
        extra = LETTERS | {"nvext": {"extra_fields": ["worker_id"]}}
        answer = client.completions.create(**request, max_tokens=8, extra_body=extra)
        used = answer.nvext["worker_id"]
        assert used["prefill_worker_id"] != used["decode_worker_id"]
        assert answer.usage.completion_tokens == 8

        stream = client.completions.create(**request, **ENDLESS)
        next(stream)
        slurm.run("scancel", job.number)
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        assert job.wait()[0] == "CANCELLED"
        wait_until_gone(everyone)
        assert job.output.count("Stopping once open requests finish") == 3
        assert "Traceback" not in job.output


def test_a_graph_without_nodes_stops_in_order_on_the_time_limits_signal(
    slurm, tmp_path, tiny_model, low_memory_lock_limit
):
    graph = write_graph(tmp_path, model=tiny_model, workers=unsplit())
    with slurm.submit(script_for(graph, OPEN, "--port=8123"), "--nodelist=oak2") as job:
        job.wait_for_output(READY)
        [worker] = running(slurm, "--disaggregation-mode=aggregated")
        assert worker.rlimit(resource.RLIMIT_MEMLOCK)[0] == low_memory_lock_limit
        client = openai_client(f"http://{HOSTS['oak2']}:8123")
        stream = client.completions.create(model=str(tiny_model), prompt="hello", **ENDLESS)
        next(stream)
        slurm.run("scancel", "--batch", "--signal=USR1", job.number)
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        assert job.wait() == ("COMPLETED", "0")
        assert "error" not in job.output
        assert not running(slurm, "-m")


def test_a_node_that_fails_ends_the_others_and_fails_the_job(slurm, tmp_path):
    program("etcd", "etcd-server")
    workers = unsplit(node="b")
    graph = write_graph(tmp_path, model="/no/model", nodes={"a": {}, "b": {}}, workers=workers)
    with slurm.submit(script_for(graph)) as job:
        assert job.wait()[0] == "FAILED"
        assert "the model folder /no/model does not exist" in job.output
        assert not running(slurm, "-m")


@pytest.mark.quick
def test_a_missing_secret_stops_the_script_before_it_starts_anything(tmp_path):
    graph = write_graph(tmp_path, env={"MY_TOKEN": "${MY_TOKEN}"}, workers=unsplit())
    ended = subprocess.run(["bash", script_for(graph)], capture_output=True, text=True)
    assert ended.returncode != 0
    assert ended.stderr.endswith("MY_TOKEN: export this secret before sbatch\n")
