"""The faults of the chaos script. Each returns once the graph is whole again."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil

from baton.engines.builtin.guides.guide_process import MAX_GUIDE_SECONDS
from tests.support.disks import filled
from tests.support.processes import wait_until
from tests.support.ranks import followers_of, has_ended

_REPAIR_SECONDS = 180
_FULL_DISK_SECONDS = _GUIDE_SECONDS = 4
_OPTIONAL = {"type": "object", "properties": {f"{index:x}": {} for index in range(9000)}}
COSTLY_GUIDES = (
    {"n": 128, "temperature": 1, "extra_body": {"guided_json": _OPTIONAL}},
    {"extra_body": {"guided_regex": "(((a{1000}){1000}){1000})"}},
)


class Faults:
    """`name` is the worker to strike. A fault of the whole graph leaves it alone."""

    def __init__(self, graph, pause_seconds):
        self._graph = graph
        self._pause_seconds = pause_seconds

    def kill(self, name):
        with self._replaced(name) as worker:
            worker.kill()

    def kill_frontend(self, _):
        self.kill("frontend")

    def kill_all(self, name):
        """Every worker of its role, so that none is left for a while."""
        role = name.partition("-")[0]
        with self._replaced(f"{role}-0") as one, self._replaced(f"{role}-1") as other:
            one.kill()
            other.kill()

    def freeze(self, name):
        with self._replaced(name) as worker:
            worker.suspend()

    def restart(self, name):
        with self._replaced(name) as worker:
            worker.terminate()

    def kill_engine(self, name):
        with self._replaced(name) as worker:
            engine_of(worker).kill()

    def kill_rank(self, name):
        with self._rank_struck(name) as rank:
            rank.kill()

    def freeze_rank(self, name):
        with self._rank_struck(name) as rank:
            rank.suspend()

    def full_disk(self, name):
        with self._replaced(name) as worker, filled(self._graph.state_dir):
            time.sleep(1)
            worker.kill()
            time.sleep(_FULL_DISK_SECONDS)

    def pause(self, _):
        family = self._graph.family()
        try:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            time.sleep(self._pause_seconds)
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()
        time.sleep(3)  # for the graph to notice what the pause has cost it
        self._wait_until_ready()

    def costly_guides(self, _):
        """Each may be answered, refused by name, or still be waiting when its client leaves."""

        def send(options):
            try:
                self._graph.complete("hi", max_tokens=200, timeout=_GUIDE_SECONDS, **options)
            except openai.BadRequestError as refusal:
                assert "limit" in refusal.response.text, refusal.response.text
            except openai.APITimeoutError:
                pass

        before = self._pids()
        with ThreadPoolExecutor() as threads:
            list(threads.map(send, COSTLY_GUIDES))
        assert self._pids() == before, "a costly guide ended a worker"

    def wait_for_abandoned_guides(self):
        """Nothing tells prefill that a client has left, so it compiles that guide to the end."""

        def waiting():
            names = [name for name in self._pids() if name.startswith("prefill")]
            metrics = map(self._graph.metrics, names)
            return sum(each.value("baton_requests", state="waiting") for each in metrics)

        wait_until(lambda: not waiting(), "the guides to be compiled", MAX_GUIDE_SECONDS + 5)

    def _pids(self):
        return {name: member.pid for name, member in self._graph.members().items()}

    @contextlib.contextmanager
    def _replaced(self, name):
        worker = self._graph.process_of(name)
        yield worker
        wait_until(
            lambda: self._pids().get(name) not in (None, worker.pid),
            f"{name} to be replaced",
            _REPAIR_SECONDS,
        )
        self._wait_until_ready()

    @contextlib.contextmanager
    def _rank_struck(self, name):
        with self._replaced(name) as worker:
            family = worker.children(recursive=True)
            yield followers_of(worker.pid)[-1]
        assert all(map(has_ended, family)), f"a process of {name} is left"

    def _wait_until_ready(self):
        def states():
            return {name: member.state for name, member in self._graph.members().items()}

        wait_until(
            lambda: set(states().values()) == {"ready"},
            lambda: f"a ready graph, in {states()}",
            _REPAIR_SECONDS,
        )


def engine_of(worker):
    (engine,) = [p for p in worker.children() if "baton.contract.child_main" in p.cmdline()]
    return engine
