"""The dull faults of a host. The tests share a graph, which starts again if one has ended it."""

import contextlib
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.errors import BatonError
from baton.graph.control.client import call_leader
from baton.runtime.control import call_worker, control_token
from baton.runtime.fetch import fetch
from baton.runtime.state import StateDir
from tests.support.disks import can_mount, filled, skip_unless_can_mount, small_disk
from tests.support.graphs import ENDLESS, running_graph, split
from tests.support.processes import run_module, wait_until, wait_until_gone
from tests.support.roles import give, roles_of
from tests.support.shortages import no_descriptors

_START = {"decode-0": "decode", "prefill-0": "prefill"}  # the one that decodes comes first
_WHOLE = ENDLESS | {"max_tokens": 400, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def running(tmp_path_factory, tiny_model):
    """Gives the running graph. It is on a small disk wherever one can be mounted."""
    graphs = []

    def running():
        if not graphs or graphs[-1].process.poll() is not None:
            folder = tmp_path_factory.mktemp("host")
            if can_mount():
                stack.enter_context(small_disk(folder, 8))
            graphs.append(stack.enter_context(running_graph(folder, tiny_model, split())))
        return graphs[-1]

    with contextlib.ExitStack() as stack:
        yield running


@pytest.fixture
def graph(running):
    graph = running()
    yield graph
    print(graph.output)
    if graph.process.poll() is None and roles_of(graph) != _START:
        for name, role in _START.items():
            give(graph, name, role)
        call_leader(StateDir(graph.state_dir), "scale", {"group": "prefill", "replicas": 1})
        assert roles_of(graph) == _START
        wait_until(graph.splits_again, "a split request")


@pytest.fixture
def full_disk(graph):
    skip_unless_can_mount()
    return lambda: filled(graph.path.parent)


def pids(graph):
    return {name: member.pid for name, member in graph.members().items()}


def entries(graph):
    return sorted((graph.state_dir / "discovery").glob("v1/*/[!.]*"))


def probes(worker):
    urls = (f"{worker.control_url}/live", f"{worker.control_url}/ready")
    return [fetch(url, 10)[0] for url in (*urls, worker.metrics_url.replace("metrics", "health"))]


def test_a_graph_that_is_paused_twice_serves_again_with_the_same_processes(graph):
    for prompt in ("p" * 100, "q" * 100):
        pause_and_check(graph, prompt)


def pause_and_check(graph, prompt):
    registrations = graph.output.count("has registered again")
    before, listed, family = pids(graph), entries(graph), graph.family()
    stream = graph.complete("hi", **_WHOLE)
    next(stream)
    for process in family:
        process.send_signal(signal.SIGSTOP)
    try:
        graph.wait_for_state("decode-0", "frozen")  # as long as Dynamo's entries last
        time.sleep(1)
    finally:
        # The frontend wakes first, as it may by chance, and finds that the entries have expired.
        for process in (p for p in family if p.pid == before["frontend"]):
            process.send_signal(signal.SIGCONT)
        try:
            wait_until(lambda: len(entries(graph)) < len(listed), "Dynamo to drop the workers")
        finally:
            for process in family:
                process.send_signal(signal.SIGCONT)
    assert list(stream)[-1].usage.completion_tokens == 400
    wait_until(graph.splits_again, "a split request")
    wait_until(lambda: entries(graph) == listed, "every entry")
    assert pids(graph) == before
    assert graph.output.count("has registered again") > registrations

    def knows_the_prompt():
        return graph.routing(prompt)["timing"].get("kv_hit_rate")

    wait_until(knows_the_prompt, "KV events to reach the router again")


def test_a_worker_that_cannot_register_says_so_everywhere(graph, full_disk):
    worker = graph.members()["decode-0"]
    (card,) = (graph.state_dir / "discovery/v1/mdc").glob(f"*{worker.worker_id:x}")
    # With a second link, the deletion frees no space. Dynamo's watch would overlook a renaming.
    (graph.path.parent / "card").hardlink_to(card)
    with full_disk():
        card.unlink()
        graph.wait_for_state("decode-0", "unlisted")
        assert probes(worker) == [200, 503, 503]
        graph.wait_for_output("which cannot register: [Errno 28]")
    graph.wait_for_state("decode-0", "ready")
    assert probes(worker) == [200, 200, 200]
    wait_until(graph.splits_again, "a split request")


def test_a_worker_is_restarted_without_disk_space_or_descriptors(graph, full_disk):
    before = pids(graph)
    with full_disk():
        assert graph.is_split()
        with no_descriptors(graph.process.pid):
            graph.process_of("prefill-0").kill()
            graph.wait_for_output("prefill-0 needs room to start")
            assert "Too many open files" in graph.output
            assert graph.members()["prefill-0"].state == "restarting"
        graph.wait_for_state("prefill-0", "ready")
        wait_until(graph.splits_again, "a split request")
    assert {name for name, pid in pids(graph).items() if pid != before[name]} == {"prefill-0"}


def test_a_change_of_role_on_a_full_disk_fails_and_ends_no_worker(graph, full_disk):
    before, listed = pids(graph), entries(graph)
    with full_disk():
        with pytest.raises(BatonError, match="cannot register as aggregated"):
            give(graph, "prefill-0", "aggregated")
        assert graph.is_split()
    wait_until(lambda: entries(graph) == listed, lambda: f"{listed}, not {entries(graph)}")
    give(graph, "prefill-0", "aggregated")
    give(graph, "decode-0", "prefill")
    used = graph.routing("hello")["worker_id"]
    assert used["decode_worker_id"] == graph.members()["prefill-0"].worker_id
    assert pids(graph) == before


def test_a_stop_and_a_change_of_role_cannot_both_count_on_the_other_worker(graph):
    def prepare_stop(name, **arguments):
        token = control_token(StateDir(graph.state_dir))
        return call_worker(graph.members()[name], token, "prepare-stop", arguments)["problem"]

    assert "last worker that can decode" in prepare_stop("decode-0")
    give(graph, "prefill-0", "decode")
    assert prepare_stop("prefill-0") is None
    with pytest.raises(BatonError, match="last worker that can decode"):
        give(graph, "decode-0", "prefill")
    with pytest.raises(BatonError, match="is stopping"):
        give(graph, "prefill-0", "prefill")
    prepare_stop("prefill-0", cancel=True)
    give(graph, "prefill-0", "prefill")
    wait_until(graph.splits_again, "a split request")


def test_changes_of_role_during_a_restart_leave_a_worker_that_decodes(graph):
    token = control_token(StateDir(graph.state_dir))
    with ThreadPoolExecutor() as pool:
        words = ("restart", "prefill", "--state-dir", graph.state_dir)
        restarting = pool.submit(run_module, "baton", *words)
        graph.wait_for_output("Restarting prefill-0")
        with pytest.raises(BatonError, match="only stands in"):
            give(graph, "prefill-1", "decode")
        # A direct call goes round that refusal.
        call_worker(graph.members()["prefill-1"], token, "role", {"role": "decode"})
        give(graph, "decode-0", "prefill")
        result = restarting.result()
    assert result.returncode == 1
    assert "prefill-1 cannot stop: it is the last worker that can decode" in result.stderr
    assert roles_of(graph)["prefill-1"] == "decode"
    wait_until(graph.splits_again, "a split request")


def test_a_deleted_state_directory_ends_the_graph_with_the_cause(graph):
    family, stream = graph.family(), graph.complete("hi", **_WHOLE)
    next(stream)
    shutil.rmtree(graph.state_dir, ignore_errors=True)
    assert list(stream)[-1].usage.completion_tokens == 400
    assert graph.wait() == 1
    assert f"the state directory {graph.state_dir} was deleted" in graph.output.splitlines()[-1]
    assert "Traceback" not in graph.output
    wait_until_gone(family)
