"""Which engine a rendered pod or job names, and how a pod starts it."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from baton.graph.spec.loader import parse_graph
from baton.settings.schema.flags import parse
from baton.settings.worker import WorkerSettings
from tests.support.processes import environment, run_module, wait_until
from tests.support.rendering import AWKWARD, SPANNING, as_started, render, write_graph
from tests.support.trtllm import HAS_REAL

pytestmark = pytest.mark.slow

both_targets = pytest.mark.parametrize("target", ["kubernetes", "dynamo"])

BUILTIN = {"args": {"engine": "builtin"}}
ONE_GPU = {"gpus": 1}
EXPERTS = {"tensor_parallel_size": 8, "moe_expert_parallel_size": 8, "print_iter_log": True}


def pair(prefill, decode):
    return {"prefill": {"role": "prefill"} | prefill, "decode": {"role": "decode"} | decode}


def engines_of_pods(graph, target):
    pods = render(graph, target).pods
    started = (as_started(pods[name]["containers"][0]) for name in ("prefill", "decode"))
    return [parse(WorkerSettings, argv, env).engine for argv, env in started]


def engines_of_job(script):
    text = script.partition("<<'END_OF_GRAPH'\n")[2].partition("END_OF_GRAPH\n")[0]
    groups = parse_graph(text, Path("graph.yaml"), {}).groups
    return [parse(WorkerSettings, group.argv, group.env).engine for group in groups]


@pytest.fixture
def broken_package(tmp_path):
    """The variables under which TensorRT-LLM is installed, and lacks a library."""
    (tmp_path / "tensorrt_llm").mkdir()
    (tmp_path / "tensorrt_llm/__init__.py").write_text("raise ImportError('libnixl.so is missing')")
    return {"PYTHONPATH": tmp_path}


@both_targets
@pytest.mark.parametrize("image", [None, "registry.example/baton:7"])
@pytest.mark.parametrize(
    ("prefill", "decode", "engines"),
    [
        ({}, {}, ["trtllm", "trtllm"]),
        ({"gpus": 2}, ONE_GPU, ["trtllm", "trtllm"]),
        ({"args": {"engine": "auto"}}, {"env": {"BATON_ENGINE": "auto"}}, ["auto", "auto"]),
        (BUILTIN, {}, ["builtin", "builtin"]),
        (BUILTIN, {"gpus": 4}, ["builtin", "builtin"]),
        ({"gpus": 8, "args": {"override-engine-args": EXPERTS}}, {}, ["trtllm", "trtllm"]),
        ({"args": {"numerics": "exact"}}, {}, ["builtin", "builtin"]),
        ({"gpus": 0}, {}, ["auto", "builtin"]),
        ({"gpus": 0}, {"args": {"device": "cpu"}}, ["auto", "auto"]),
    ],
)
def test_a_pod_with_a_gpu_names_the_engine_of_its_model(
    tmp_path, target, image, prefill, decode, engines
):
    graph = write_graph(tmp_path, image=image, workers=pair(prefill, decode))
    assert engines_of_pods(graph, target) == engines


@both_targets
@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({"gpus": 4} | BUILTIN, "4"),
        ({"args": {"engine": "builtin", "tensor-parallel-size": 4}}, "4"),
        ({"gpus": 0, "args": {"tensor-parallel-size": 4}}, None),
    ],
)
def test_a_built_in_pod_gets_a_device_for_each_rank(tmp_path, target, keys, limit):
    graph = write_graph(tmp_path, workers={"w": {"role": "aggregated"} | keys})
    rendered = render(graph, target)
    main = rendered.pods["w"]["containers"][0]
    assert main.get("resources", {}).get("limits", {}).get("nvidia.com/gpu") == limit
    assert parse(WorkerSettings, *as_started(main)).tensor_parallel_size == 4
    assert "8Gi" in rendered.text, "NCCL needs shared memory"


def test_a_built_in_job_asks_for_the_gpus_of_all_ranks(tmp_path):
    decode = {"args": {"engine": "builtin", "tensor-parallel-size": 4}}
    graph = write_graph(tmp_path, workers=pair({"gpus": 2} | BUILTIN, decode))
    done = run_module("baton", "render", graph, "--to=slurm")
    assert "#SBATCH --gres=gpu:6\n" in done.stdout and "MPI" not in done.stderr


def test_each_model_has_its_own_engine(tmp_path):
    other = {"role": "aggregated", "gpus": 0, "args": {"served-model-name": "other"}}
    graph = write_graph(tmp_path, workers=pair({}, {}) | {"other": other})
    assert engines_of_pods(graph, "kubernetes") == ["trtllm", "trtllm"]


def test_settings_that_only_the_built_in_engine_takes_still_render(tmp_path):
    sizes = {"cuda_graph_config": {"batch_sizes": [1, 2], "max_batch_size": 4}}
    workers = pair({}, {"args": {"override-engine-args": sizes}})
    assert engines_of_pods(write_graph(tmp_path, workers=workers), "dynamo") == ["auto", "auto"]


def test_a_broken_import_stops_a_pod_with_the_cause(tmp_path, tiny_model, broken_package):
    graph = write_graph(tmp_path, model=tiny_model, workers={"w": {"role": "aggregated"}})
    argv, _ = as_started(render(graph, "kubernetes").pods["w"]["containers"][0])
    assert "--engine=trtllm" in argv  # or the worker would start, and serve
    ended = run_module("worker", *argv, env=broken_package)
    assert ended.returncode == 1
    assert "libnixl.so is missing" in ended.stderr


@pytest.mark.parametrize(
    ("keys", "engines"),
    [
        ({"workers": pair(ONE_GPU, ONE_GPU)}, ["trtllm", "trtllm"]),
        ({"workers": pair({}, {}), "nodes": {"a": {"gpus": 2}}}, ["trtllm", "trtllm"]),
        ({"workers": pair({"gpus": 8}, ONE_GPU)}, ["trtllm", "trtllm"]),
        ({"workers": pair({}, {})}, ["auto", "auto"]),
        ({"workers": pair(ONE_GPU, ONE_GPU), "nodes": {"a": {"python": "/x"}}}, ["auto", "auto"]),
        ({"workers": pair(ONE_GPU | BUILTIN, ONE_GPU)}, ["builtin", "builtin"]),
    ],
)
def test_a_job_with_gpus_names_the_engine_that_its_interpreter_has(
    tmp_path, broken_package, keys, engines
):
    graph = write_graph(tmp_path, **keys)
    rendered = run_module("baton", "render", graph, "--to=slurm", env=broken_package)
    assert engines_of_job(rendered.stdout) == engines


@pytest.mark.skipif(HAS_REAL, reason="TensorRT-LLM is installed")
@pytest.mark.parametrize(
    ("prefill", "engine"),
    [
        (ONE_GPU, "auto"),
        ({"gpus": 2}, "auto"),
        ({"args": {"pipeline-parallel-size": 2}}, "trtllm"),
        ({"gpus": 2, "args": {"enable-attention-dp": True}}, "trtllm"),
    ],
)
def test_without_the_package_a_job_names_it_only_if_the_graph_needs_it(tmp_path, prefill, engine):
    graph = write_graph(tmp_path, workers=pair(prefill, ONE_GPU))
    assert engines_of_job(render(graph, "slurm").text) == [engine, engine]


@both_targets
def test_on_another_image_the_worker_gets_a_shells_paths_and_the_signal(tmp_path, target):
    """NVIDIA's image exports its library paths in the file that BASH_ENV names."""
    (tmp_path / "python3").symlink_to(sys.executable)
    (tmp_path / "bashrc").write_text("export LD_LIBRARY_PATH=/usr/local/ucx/lib\n")
    (tmp_path / "worker.py").write_text(
        "import os, pathlib, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "pathlib.Path('started').touch()\n"
        "signal.sigwait([signal.SIGTERM])\n"
        "print([os.getpid(), os.environ.get('LD_LIBRARY_PATH'), sys.argv[1:]])\n"
    )
    graph = write_graph(tmp_path, model=AWKWARD, image="mine:1", workers=pair({}, {}))
    main = render(graph, target).pods["decode"]["containers"][0]
    argv, env = as_started(main)
    env |= {"BASH_ENV": tmp_path / "bashrc", "PATH": f"{tmp_path}:/usr/bin:/bin"}
    with subprocess.Popen(
        [*main["command"], *argv], cwd=tmp_path, env=environment(env), stdout=subprocess.PIPE
    ) as process:
        wait_until((tmp_path / "started").exists, "the worker to start")
        process.send_signal(signal.SIGTERM)
        printed = process.communicate()[0].decode()
    assert printed == f"{[process.pid, '/usr/local/ucx/lib', argv]}\n"


@pytest.mark.parametrize(("engine", "program"), [("auto", "bash"), ("builtin", "python3")])
def test_several_gpus_under_auto_get_the_shell_that_tensorrt_llm_needs(tmp_path, engine, program):
    workers = {"w": {"role": "aggregated", "gpus": 8, "args": {"engine": engine}}}
    pods = render(write_graph(tmp_path, image="mine:1", workers=workers), "kubernetes").pods
    assert pods["w"]["containers"][0]["command"][0] == program


@both_targets
def test_the_built_in_engine_needs_no_shell_in_its_image(tmp_path, target):
    pods = render(write_graph(tmp_path, image="mine:1", workers=pair(BUILTIN, {})), target).pods
    assert pods["decode"]["containers"][0]["command"] == ["python3", "-m", "worker"]


@pytest.mark.parametrize(
    ("env", "file"), [({}, "/etc/bash.bashrc"), ({"BASH_ENV": "/mine"}, "/mine")]
)
def test_on_another_image_the_ranks_of_other_pods_get_a_shells_paths(tmp_path, env, file):
    """The operator passes a container's variables on to them, and starts each by `bash -c`."""
    graph = write_graph(tmp_path, image="mine:1", env=env, **SPANNING)
    main = render(graph, "dynamo").pods["w"]["containers"][0]
    assert as_started(main)[1]["BASH_ENV"] == file
