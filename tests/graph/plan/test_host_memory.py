"""The host caches of a machine's workers, against its memory."""

import psutil
import pytest

from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware, find_hardware
from baton.graph.plan.launch_plan import make_plan, rescale
from baton.graph.plan.validation import validate_graph
from baton.runtime.control_groups import memory_limits
from tests.support.plans import graph_of
from tests.support.processes import run_module

GIB = 2**30
SPLIT = """
    workers:
      p: {role: prefill, args: {host-cache-gb: 4}}
      d: {role: decode, replicas: 2, args: {host-cache-gb: 6, max-pause-ms: 25}}
"""
TWO_NODES = """
    nodes: {a: {address: 127.0.0.1}, b: {address: %s}}
    workers:
      d: {role: decode, replicas: 2, args: {host-cache-gb: 10}}
"""


def plan_for(text, gib, gpus="", **options):
    return make_plan(graph_of(text), Hardware(8, tuple(gpus), gib * GIB), {}, **options)


def test_the_caches_of_all_workers_must_fit_together():
    options = [worker.engine_args for worker in plan_for(SPLIT, 16).workers]
    given = [(each["host_cache_gb"], each["max_pause_ms"]) for each in options]
    assert given == [(4, None), (6, 25), (6, 25)]
    with pytest.raises(BatonError) as caught:
        plan_for(SPLIT, 15)
    assert str(caught.value).startswith(
        "g.yaml:3: the host caches on this machine add up to 16 GiB (4 for p, 12 for d), "
        "but it has 15.0 GiB of memory; lower `host-cache-gb`"
    )


def test_a_group_grows_only_as_far_as_the_memory():
    plan = plan_for(SPLIT, 22)
    assert len(rescale(plan, "d", 3).worker_names("d")) == 3
    with pytest.raises(BatonError, match="add up to 28 GiB"):
        rescale(plan, "d", 4)


def test_a_node_counts_the_workers_at_its_own_address():
    assert len(plan_for(TWO_NODES % "127.0.0.2", 10, node="a").workers) == 2
    with pytest.raises(BatonError, match="on the node a add up to 20 GiB"):
        plan_for(TWO_NODES % "127.0.0.1", 10, node="a")


def test_a_worker_that_spans_nodes_has_a_part_on_each():
    text = """
        nodes: {a: {address: 127.0.0.1}, b: {address: 127.0.0.2}}
        workers:
          d: {role: decode, nodes: [a, b], nodes-per-worker: 2, gpus: 2, args: {host-cache-gb: 20}}
    """
    assert len(plan_for(text, 10, "0", node="b").workers) == 1
    with pytest.raises(BatonError, match="on the node b add up to 10 GiB"):
        plan_for(text, 9, "0", node="b")


def test_an_engine_files_cache_counts_and_an_encode_workers_does_not(tmp_path):
    (file := tmp_path / "engine.yaml").write_text(f"kv_cache_config: {{host_cache_size: {GIB}}}")
    text = f"""
        workers:
          e: {{role: encode, args: {{host-cache-gb: 100}}}}
          d: {{role: decode, args: {{extra-engine-args: {file}, tensor-parallel-size: 2}}}}
    """
    with pytest.raises(BatonError, match=r"add up to 2 GiB \(2 for d\)"):
        validate_graph(graph_of(text), Hardware(1, (), GIB), {})


def test_check_judges_this_machine_and_not_one_that_is_described(tmp_path):
    memory = find_hardware({"CUDA_VISIBLE_DEVICES": ""}).memory_bytes
    assert 0 < memory <= psutil.virtual_memory().total
    group = f"{{role: decode, replicas: 2, args: {{host-cache-gb: {0.6 * memory / GIB}}}}}"
    (file := tmp_path / "g.yaml").write_text(f"model: no/such\nworkers: {{d: {group}}}")
    for command in (["check"], ["up", "--state-dir", tmp_path / "state"]):
        refused = run_module("baton", *command, file)
        assert refused.returncode == 1 and "the host caches on this machine" in refused.stderr
    assert run_module("baton", "check", file, "--gpus", "0").returncode == 0


def test_both_versions_of_control_groups_limit_the_memory(tmp_path):
    files = {
        "pod/memory.max": "4096\n",
        "pod/app/memory.max": "max\n",
        "memory/memory.limit_in_bytes": "8192\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory_limits(tmp_path, "0::/pod/app\n")) == [4096]
    assert list(memory_limits(tmp_path, "3:memory:/not/mounted\n")) == [8192]
