"""The balancer on a real graph of three workers.

Each token costs its worker 20 ms of sleep, so a step's length follows from its batch and hardly
from the machine: 2 streams are far within the limit, and 24 cannot meet it.
"""

import contextlib
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.graphs import group, running_graph
from tests.support.processes import wait_until
from tests.support.slow_tokens import SLOW

BALANCE = {"ttft": "5s", "itl": "450ms", "window-seconds": 2, "patience-seconds": 1.5}
STEADY_SECONDS = 7  # twice what a move needs


@contextlib.contextmanager
def traffic(graph, clients, input_tokens, output_tokens):
    stop = threading.Event()

    def client():
        while not stop.is_set():
            prompt = random.choices(range(10, 250), k=input_tokens)
            reply = graph.complete(
                prompt, max_tokens=output_tokens, extra_body={"ignore_eos": True}
            )
            assert reply.usage.completion_tokens == output_tokens

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
        for each in running:
            each.result()


def test_it_moves_a_worker_when_the_traffic_turns_and_not_before(tmp_path, tiny_model):
    workers = {"prefill": group("prefill", SLOW, replicas=2), "decode": group("decode", SLOW)}
    env, top = {"PYTHONPATH": Path(__file__).parents[2]}, {"balance": BALANCE}
    with running_graph(tmp_path, tiny_model, workers, env=env, top=top) as graph:

        def decoders():
            return {name for name, member in graph.members().items() if member.role == "decode"}

        with traffic(graph, clients=2, input_tokens=600, output_tokens=4):
            time.sleep(STEADY_SECONDS)
        assert graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok") > 4
        assert decoders() == {"decode-0"}
        assert "Moved" not in graph.output

        with traffic(graph, clients=24, input_tokens=8, output_tokens=12):
            graph.wait_for_output("Moved ", seconds=60)
            (moved,) = decoders() - {"decode-0"}
            wait_until(
                lambda: graph.metrics(moved).value("baton_generated_tokens_total"),
                lambda: f"{moved} to decode",
            )
            graph.process_of("balancer").kill()
        assert re.findall(
            r"Moved (\S+) to decode: tokens are [\d,.]+ ms apart of 450", graph.output
        ) == [moved]
        assert graph.is_split()
        graph.wait_until_idle()
