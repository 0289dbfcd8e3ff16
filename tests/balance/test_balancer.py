"""The balancer's turns, against pages of metrics whose numbers the test chooses."""

import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from baton.balance.balancer import Balancer
from baton.balance.settings import Rules
from baton.errors import BatonError
from baton.runtime.addresses import free_port
from baton.runtime.members import Member


class Deployment:
    """Decode's tokens are 100 ms apart, and prefill is idle."""

    def __init__(self, port):
        self.url, self.now = f"http://127.0.0.1:{port}", 0
        self.asked, self.refusing, self.idle = [], set(), set()
        rules = Rules(ttft=1000, itl=50, patience_seconds=1, cool_down_seconds=3)
        self._balancer = Balancer(rules, self._change_role, lambda: self.now)
        self.members = {}

    def add(self, name, role, state="ready", url=None, model=None):
        self.members[name] = Member(
            name, role, 1, state, metrics_url=url or f"{self.url}/{name}", model=model
        )

    def page(self, name):
        tokens = 100 * self.now * (self.members[name].role == "decode" and name not in self.idle)
        return (
            f"baton_inter_token_latency_seconds_count {tokens}\n"
            f"baton_inter_token_latency_seconds_sum {tokens / 10}\n"
            f'baton_requests{{state="running"}} {10 * bool(tokens)}\n'
        )

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self._balancer.step(list(self.members.values()))

    def _change_role(self, name, role):
        self.asked.append(name)
        if name in self.refusing:
            raise BatonError(f"{name} refused: its engine cannot decode")
        self.add(name, role, model=self.members[name].model)


@pytest.fixture
def deployment(caplog):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(deployment.page(self.path[1:]).encode())

    caplog.set_level(logging.INFO)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        deployment = Deployment(server.server_port)
        deployment.add("d", "decode")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield deployment
        server.shutdown()


def test_after_a_refusal_it_asks_another_worker(deployment, caplog):
    deployment.add("a", "prefill")
    deployment.add("b", "prefill")
    deployment.refusing.add("a")
    deployment.run(20)
    assert deployment.asked == ["a", "b"]
    refusal, move, stuck = caplog.messages
    assert refusal == "Could not move a to decode: a refused: its engine cannot decode"
    assert move.startswith("Moved b to decode: tokens are 100.0 ms apart of 50")
    assert stuck.endswith("but prefill is at min-prefill")


def test_only_workers_that_answer_count_toward_a_minimum(deployment):
    deployment.add("dead", "prefill", url=f"http://127.0.0.1:{free_port()}/metrics")
    deployment.add("leaving", "prefill", "draining")
    deployment.add("unsplit", "aggregated")
    deployment.add("a", "prefill")
    deployment.run(10)
    assert not deployment.asked
    deployment.add("b", "prefill")
    deployment.run(10)
    assert deployment.asked == ["a"]


def test_it_replaces_the_last_decode_worker_only_once_that_has_failed_for_good(deployment):
    deployment.add("a", "prefill")
    deployment.add("b", "prefill")
    deployment.add("d", "decode", "restarting")
    deployment.run(10)
    assert not deployment.asked
    deployment.add("d", "decode", "failed")
    deployment.run(3)
    assert deployment.asked == ["a"]


def test_each_model_has_its_own_pressure_minimums_and_pace(deployment, caplog):
    del deployment.members["d"]
    for model, prefills in {"idle": 2, "least": 1, "a": 2, "b": 2, "unsplit": 0}.items():
        deployment.add(f"{model}-d", "decode", model=model)
        for n in range(prefills):
            deployment.add(f"{model}-p{n}", "prefill", model=model)
    deployment.idle.add("idle-d")
    deployment.run(3)  # shorter than the cool-down, which a move of another model does not begin
    assert deployment.asked == ["a-p0", "b-p0"]
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "No worker of least can move",
        "Moved a-p0 of a to decode",
        "Moved b-p0 of b to decode",
    ]
