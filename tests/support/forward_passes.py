"""A graph's forward-pass metrics, read with the subscriber and the decoder of Dynamo's planner."""

import asyncio
import contextlib
import json
import sys
import threading

import msgspec

from baton.runtime.binding import LISTENERS
from baton.runtime.environment import broker_url
from baton.runtime.state import StateDir
from tests.support.processes import Running, wait_until


class Reader(Running):
    def of(self, worker_id):
        lines = [line for line in self.output.splitlines() if line.startswith('{"version"')]
        return [m for m in map(json.loads, lines) if m["worker_id"] == str(worker_id)]

    def steps_of(self, worker_id):
        """The scheduled work of each step that had any."""
        return [
            {name: value for name, value in message["scheduled_requests"].items() if value}
            for message in self.of(worker_id)
            if message["wall_time"] > 0
        ]


@contextlib.contextmanager
def reading_forward_passes(graph):
    state_dir = StateDir(graph.state_dir)
    env = dict.fromkeys(LISTENERS, "127.0.0.1")
    env |= {"DYN_FILE_KV": state_dir.discovery, "DYN_ZMQ_BROKER_URL": broker_url(state_dir.sockets)}
    workers = [member.worker_id for member in graph.members().values() if member.is_worker]
    with Reader(__name__, env=env) as reader:
        # An idle worker reports once a second.
        wait_until(lambda: all(map(reader.of, workers)), lambda: f"reports in {reader.output}", 60)
        yield reader


def check_one_split_request(graph, prompt):
    """`prompt` is in no cache yet, and fits into one step."""
    prefill, decode = (graph.members()[name].worker_id for name in ("prefill-0", "decode-0"))
    with reading_forward_passes(graph) as reader:
        graph.complete(prompt, max_tokens=3, extra_body={"ignore_eos": True})
        wait_until(
            lambda: reader.steps_of(prefill) and len(reader.steps_of(decode)) >= 2,
            lambda: f"three steps in {reader.output}",
        )
    length = len(prompt)
    assert reader.steps_of(prefill) == [{"num_prefill_requests": 1, "sum_prefill_tokens": length}]
    assert reader.steps_of(decode) == [
        {"num_decode_requests": 1, "sum_decode_kv_tokens": length + step} for step in range(2)
    ]


async def main():
    from dynamo.common.forward_pass_metrics import decode
    from dynamo.llm import FpmEventSubscriber
    from dynamo.runtime import DistributedRuntime

    def relay(subscriber):
        while (data := subscriber.recv()) is not None:
            sys.stdout.write(msgspec.json.encode(decode(data)).decode() + "\n")
            sys.stdout.flush()

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    for component in ("prefill", "backend"):
        subscriber = FpmEventSubscriber(runtime.endpoint(f"dynamo.{component}.generate"))
        threading.Thread(target=relay, args=(subscriber,), daemon=True).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
