"""Measures what it costs rank 0 to send a step of decodes to the other ranks.

    python -m tests.engines.builtin.step_sending [--ranks N] [--sequences N] [--context N]

The ranks are processes that only receive and decode. Each answers, so that the time until the last
one has the step is known too.
"""

import argparse
import multiprocessing
import random
import statistics
import time

from baton.engines.builtin.core import ScheduledSequence, SchedulerOutput
from baton.engines.builtin.ranks.messages import Channel, Step, send_step


def receive(connection):
    channel = Channel(connection, Step)
    while channel.receive().step.sequences:
        connection.send(time.perf_counter())


def main(arguments):
    pick, size = random.Random(0), arguments.context // 32 + 1
    step = SchedulerOutput(
        [
            ScheduledSequence(index, [0], arguments.context, pick.sample(range(10**5), size), 1)
            for index in range(arguments.sequences)
        ]
    )
    pipes = [multiprocessing.Pipe() for _ in range(arguments.ranks - 1)]
    for _, theirs in pipes:
        multiprocessing.Process(target=receive, args=(theirs,), daemon=True).start()
    connections, rounds = [ours for ours, _ in pipes], []
    for _ in range(1000):
        started, cpu_started = time.perf_counter(), time.thread_time()
        send_step(connections, step, 0)
        spent = time.thread_time() - cpu_started
        rounds.append((spent, max(connection.recv() for connection in connections) - started))
    send_step(connections, SchedulerOutput(), 0)
    spent, arrival = (statistics.median(each) * 1e3 for each in zip(*rounds, strict=True))
    print(f"rank 0 spends {spent:.3f} ms; the last rank has the step after {arrival:.3f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--context", type=int, default=1024)
    main(parser.parse_args())
