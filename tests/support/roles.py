"""A graph whose workers change their roles, and the traffic that must not notice."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from baton.graph.control.client import change_role
from baton.runtime.state import StateDir
from tests.support.graphs import LETTERS, group, running_graph
from tests.support.replies import ask

START = {"prefill-0": "prefill", "decode-0": "decode", "decode-1": "decode"}


def three_workers(folder, model, args=None, **options):
    """A running graph with the workers of `START`. `options` are those of `running_graph`."""
    workers = {"prefill": group("prefill", args), "decode": group("decode", args, replicas=2)}
    return running_graph(folder, model, workers, **options)


def roles_of(graph):
    return {name: member.role for name, member in graph.members().items() if member.is_worker}


def give(graph, name, role):
    return change_role(StateDir(graph.state_dir), name, role)


def restore(graph):
    for name, role in reversed(START.items()):  # those that decode first
        give(graph, name, role)


def some_cases(count):
    """Prompts of up to five blocks, greedy or seeded, streamed or not."""
    chance = random.Random(0)
    return [
        {
            "prompt": [chance.randrange(3, 250) for _ in range(chance.randrange(1, 160))],
            "max_tokens": chance.choice((1, 4, 40)),
            "temperature": index % 2,
            "seed": index,
            "stream": index % 3 == 0,
            **LETTERS,
        }
        for index in range(count)
    ]


@contextlib.contextmanager
def traffic(graph, cases, clients=4):
    """Gives a list that fills with (the index of a case, its reply or its error)."""
    outcomes, stop, numbers = [], threading.Event(), itertools.count()

    def client():
        while not stop.is_set():
            index = next(numbers) % len(cases)
            try:
                outcomes.append((index, ask(graph, **cases[index])))
            except Exception as error:
                outcomes.append((index, error))

    with ThreadPoolExecutor(clients) as pool:
        for _ in range(clients):
            pool.submit(client)
        try:
            yield outcomes
        finally:
            stop.set()
