import json

import pytest

from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware, find_hardware
from baton.graph.plan.launch_plan import make_plan, rescale
from baton.graph.plan.placement import GpuDemand, Placement, place
from baton.graph.spec.loader import read_graph
from baton.runtime.control_groups import cpu_quotas


@pytest.fixture
def plan(tmp_path):
    """Plans a graph of groups, which are decode workers unless they say otherwise."""

    def make(gpus="", environ=None, top=None, overrides=None, **groups):
        workers = {name: {"role": "decode"} | group for name, group in groups.items()}
        content = {"model": "m", "workers": workers} | (top or {})
        (tmp_path / "g.yaml").write_text(json.dumps(content))
        graph, hardware = read_graph(tmp_path / "g.yaml"), Hardware(8, tuple(gpus))
        return make_plan(graph, hardware, environ or {}, **overrides or {})

    return make


def gpus_of(plan):
    """Each worker's devices and its part of their memory."""

    def share(argv):
        given = [flag.partition("=")[2] for flag in argv if flag.startswith("--gpu-memory-share")]
        return float(given[-1]) if given else 1

    return [
        (each.env.get("CUDA_VISIBLE_DEVICES"), share(each.argv)) for each in plan.local_launches[1:]
    ]


def test_flags_overrule_the_graph(plan):
    made = plan(a={}, top={"frontend": {"port": 1}}, overrides={"model": "-$(x) y", "port": 2})
    assert (made.frontend.port, made.workers[0].settings.model) == (2, "-$(x) y")


def test_a_model_folder_is_found_beside_the_graph_and_keeps_its_name(plan, tmp_path):
    (tmp_path / "m").mkdir()
    (worker,) = plan(a={}).workers
    assert (worker.settings.model, worker.served_model_name) == (str(tmp_path / "m"), "m")


def test_cores_are_shared_out_unless_the_user_has(plan):
    def threads(made):
        return {each.name: each.env["OMP_NUM_THREADS"] for each in made.local_launches[1:]}

    groups = {"a": {"replicas": 2}, "b": {"env": {"OMP_NUM_THREADS": 5}}}
    assert threads(plan(**groups)) == {"a-0": "2", "a-1": "2", "b-0": "5"}
    assert threads(plan(environ={"OMP_NUM_THREADS": "7"}, a={})) == {"a-0": "7"}
    assert set(threads(plan(a={"replicas": 9})).values()) == {"1"}


@pytest.mark.parametrize(
    ("gpus", "groups", "expected"),
    [
        ("", [{}, {}], [(None, 1), (None, 1)]),
        ("0", [{}, {}], [("0", 0.5), ("0", 0.5)]),
        ("35", [{}, {}], [("3", 1), ("5", 1)]),
        ("01", [{"replicas": 3}], [("0", 0.5), ("1", 1), ("0", 0.5)]),
        ("0", [{"args": {"device": "cpu"}}, {}], [(None, 1), ("0", 1)]),
        ("0", [{"args": {"gpu-memory-share": 0.3}}, {}], [("0", 0.3), ("0", 0.7)]),
        ("01", [{}, {"env": {"CUDA_VISIBLE_DEVICES": 0}}], [("1", 1), ("0", 1)]),
        ("35", [{}, {"args": {"device": "cuda:0"}}], [("5", 1), (None, 1)]),
        ("0", [{}, {"env": {"CUDA_VISIBLE_DEVICES": ""}}], [("0", 1), ("", 1)]),
    ],
)
def test_gpus_are_spread_and_shared(plan, gpus, groups, expected):
    assert gpus_of(plan(gpus, **dict(zip("ab", groups, strict=False)))) == expected


def test_shares_that_overfill_a_gpu_are_refused(plan):
    with pytest.raises(BatonError, match="a-0, a-1 share GPU 0"):
        plan("0", a={"replicas": 2, "args": {"gpu-memory-share": 0.6}})


def test_a_worker_of_several_gpus_gets_them_or_is_refused():
    demands = [GpuDemand("small", 1), GpuDemand("large", 2)]
    assert place(demands, "012") == [Placement(("2",), 1), Placement(("0", "1"), 1)]
    with pytest.raises(BatonError, match="large needs 2 GPUs, but there are 1"):
        place(demands, "0")


def ranks(size, **args):
    return {"args": {"engine": "builtin", "tensor-parallel-size": size} | args}


def test_built_in_workers_of_different_sizes_get_their_own_gpus(plan):
    prefill = {"role": "prefill", "replicas": 2, "gpus": 2, "args": {"engine": "builtin"}}
    made = plan("01234567", p=prefill, d=ranks(4))
    assert gpus_of(made) == [("0,1", 1), ("2,3", 1), ("4,5,6,7", 1)]
    assert [worker.engine_args["tensor_parallel_size"] for worker in made.workers] == [2, 2, 4]
    assert "--tensor-parallel-size=2" in made.local_launches[1].argv


def test_gpus_give_the_ranks_that_expert_groups_need(plan):
    args = {"engine": "builtin", "expert-parallel-size": 2}
    options = plan("0123", a={"gpus": 4, "args": args}).workers[0].engine_args
    assert (options["tensor_parallel_size"], options["expert_parallel_size"]) == (4, 2)


def test_a_worker_that_is_added_gets_gpus_for_all_its_ranks_or_is_refused(plan):
    made = rescale(plan("01234", a={"gpus": 2, "args": {"engine": "builtin"}}), "a", 2)
    assert gpus_of(made) == [("0,1", 1), ("2,3", 1)]
    with pytest.raises(BatonError, match="a-2 needs 2 GPUs, but other workers hold 4 of the 5"):
        rescale(made, "a", 3)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("gpus", "group"),
    [
        ("", ranks(2)),
        ("", ranks(2, engine="auto")),
        ("0", ranks(2, device="cpu")),
        ("0", ranks(2) | {"gpus": 0}),
        ("0", ranks(2) | {"env": {"CUDA_VISIBLE_DEVICES": ""}}),
    ],
)
def test_ranks_run_on_the_cpu_if_asked_to_or_without_any_gpu(plan, gpus, group, dry_run):
    launch = plan(gpus, a=group, overrides={"dry_run": dry_run}).local_launches[1]
    assert (launch.gpus, launch.placement.gpus) == (0, ())
    assert launch.worker.engine_args["tensor_parallel_size"] == 2


@pytest.mark.parametrize(
    ("gpus", "group"),
    [("0", ranks(2)), ("", ranks(2) | {"gpus": 2}), ("", ranks(2, device="cuda"))],
)
def test_other_ranks_need_a_gpu_each(plan, gpus, group):
    with pytest.raises(BatonError, match="a-0 needs 2 GPUs, but there are"):
        plan(gpus, a=group, overrides={"dry_run": True})


def test_each_built_in_rank_gets_a_share_of_the_cores(plan):
    made = plan(a=ranks(3), b={})
    assert [each.env["OMP_NUM_THREADS"] for each in made.local_launches[1:]] == ["6", "2"]


def test_a_workers_migration_limit_moves_to_the_frontend(plan):
    old_style = {"args": {"migration-limit": 7}}
    made = plan(a=old_style)
    assert made.frontend.migration_limit == 7
    assert not any("migration" in flag for flag in made.local_launches[1].argv)
    with pytest.raises(BatonError, match="more than one value"):
        plan(a=old_style, top={"frontend": {"migration-limit": 1}})


def test_what_a_worker_would_refuse_is_refused_with_its_group(plan):
    with pytest.raises(BatonError, match=r"g\.yaml:1: a: .*parallel"):
        plan(a={"args": {"engine": "builtin", "pipeline-parallel-size": 2}})


@pytest.mark.parametrize(
    ("visible", "gpus"), [("", ()), ("-1", ()), ("2, GPU-a,x,1", ("2", "GPU-a"))]
)
def test_an_outer_device_list_is_respected(visible, gpus):
    assert find_hardware({"CUDA_VISIBLE_DEVICES": visible}).gpus == gpus


def test_gpus_are_counted_by_nvidia_smi(tmp_path):
    assert find_hardware({"PATH": str(tmp_path)}).gpus == ()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: H100'\necho 'GPU 1: H100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert find_hardware({"PATH": str(tmp_path)}).gpus == ("0", "1")


def test_both_versions_of_control_groups_limit_the_cores(tmp_path):
    files = {
        "pod/cpu.max": "250000 100000\n",
        "pod/app/cpu.max": "max 100000\n",
        "cpu/cpu.cfs_quota_us": "400000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path, "0::/pod/app\n")) == [3]
    assert list(cpu_quotas(tmp_path, "3:cpu:/not/mounted\n")) == [4]
