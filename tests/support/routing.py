"""Asks a graph's router what it does and what it believes."""

import contextlib
import random

import openai

from baton.runtime.addresses import free_port
from baton.runtime.route_check import ROUTE_CHECK
from tests.support.graphs import Metrics, openai_client
from tests.support.processes import Running, wait_until

_random = random.Random(0)


def new_tokens(count):
    """Tokens that no cache holds."""
    return [_random.randrange(3, 250) for _ in range(count)]


class Router:
    """One frontend of a graph. `pin` is a field of `nvext` that names a worker."""

    def __init__(self, graph, url=None):
        self.url = url or graph.url
        self._graph = graph
        self._client = openai_client(self.url)

    def ask(self, prompt, max_tokens=2, **pin):
        extra = {"ignore_eos": True, "nvext": {"extra_fields": ["worker_id", "timing"]} | pin}
        return self._client.completions.create(
            model=self._graph.model, prompt=prompt, max_tokens=max_tokens, extra_body=extra
        )

    def route(self, prompt, **pin):
        """The names of the prefill worker, if one is used, and the decode worker."""
        return self.workers_of(self.ask(prompt, **pin))

    def workers_of(self, answer):
        names = {m.worker_id: m.name for m in self._graph.members().values() if m.worker_id}
        used = answer.nvext["worker_id"]
        return names.get(used.get("prefill_worker_id")), names[used["decode_worker_id"]]

    def expected_hit_rate(self, prompt, **pin):
        """No engine sees this request, so it changes no cache."""
        return self.ask(prompt, annotations=[ROUTE_CHECK], **pin).nvext["timing"]["kv_hit_rate"]

    def wait_until_it_knows(self, prompt, **pin):
        wait_until(lambda: self.expected_hit_rate(prompt, **pin) > 0, "the router to see a prefix")

    def wait_for_workers(self):
        """Until each worker is chosen now and then."""
        missing = {name for name, member in self._graph.members().items() if member.is_worker}

        def all_seen():
            with contextlib.suppress(openai.APIStatusError, openai.APIConnectionError, KeyError):
                missing.difference_update(self.route([5], annotations=[ROUTE_CHECK]))
            return not missing

        wait_until(all_seen, lambda: f"a route to {missing}", 40)

    def metrics(self):
        return Metrics(f"{self.url}/metrics")


@contextlib.contextmanager
def another_frontend(graph, *flags):
    """Other flags for the same workers, which is much quicker than another graph."""
    port = free_port()
    with Running("baton.frontend", "--port", port, "--state-dir", graph.state_dir, *flags) as run:
        run.wait_for_output("Listening at")
        router = Router(graph, f"http://127.0.0.1:{port}")
        router.wait_for_workers()
        yield router
        run.stop()
