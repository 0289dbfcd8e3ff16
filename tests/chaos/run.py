"""Strikes a graph with faults under load, and compares every answer with a reference.

    python -m tests.chaos.run --requests 10000 --faults 100 --model tiny

The graph has two prefill and two decode workers, and no request may fail. The references come from
one unsplit worker, in float32. After the first third of the faults, the frontend, prefill-0 and
decode-0 are spared, so that their memory and descriptors can be compared from then on. Filling the
disk needs the right to mount a file system, and is left out without it. With `--ranks` above 1,
every worker has that tensor-parallel size, and faults strike single ranks too.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.chaos.faults import Faults
from tests.support.disks import can_mount, small_disk
from tests.support.graphs import LETTERS, SMOL, running_graph, split, unsplit
from tests.support.replies import ask
from tests.support.slow_tokens import A_LITTLE_SLOW
from tests.support.tiny_models import save_tiny_model

ROLES = ("prefill", "decode")
# A method of `Faults`, and the role that it strikes. The early ones spare no process of it.
EARLY_KINDS = (("kill_frontend", "frontend"), ("kill_all", "decode"))
KINDS = (
    *EARLY_KINDS,
    *itertools.product(("kill", "freeze", "restart", "kill_engine"), ROLES),
    ("full_disk", "decode"),
    ("pause", "all"),
    ("costly_guides", "all"),
)
RANK_KINDS = tuple(itertools.product(("kill_rank", "freeze_rank"), ROLES))
PHASES = 3
DISK_MIB = 320
LEASE_SECONDS = 5
RETRY_SECONDS = 90  # on busy cores, a worker takes far longer to start than the default allows
SPARED = ("frontend", "frontend-gateway", "prefill-0", "decode-0")
WORDS = ("the", "a", "ship", "keeper", "night", "storm", "lamp", "saw", "and", "then", "sea", "old")
SETTINGS = [
    {},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 0.8, "frequency_penalty": 1.0, "presence_penalty": 0.5},
    {"repetition_penalty": 1.3, "min_tokens": 8},
    {"temperature": 1.0, "n": 2},
    {"temperature": 1.0, "guided_regex": "[a-z]{999}"},
]
# What allocators and connection pools move by without any leak.
MEMORY_SLACK, DESCRIPTOR_SLACK = 0.05, 8


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)  # (kind, role, when)
    waits: list = field(default_factory=list)  # (from, to): each request's longest silence
    footprints: dict = field(default_factory=dict)  # (name, pid): (bytes, descriptors) by phase
    problems: list = field(default_factory=list)


def make_cases(count, pick, extra):
    stems = [" ".join(pick.choices(WORDS, k=40)) for _ in range(4)]
    return [
        {
            "prompt": pick.choice([*stems, ""])
            + " ".join(pick.choices(WORDS, k=pick.randint(1, 30))),
            "max_tokens": pick.randint(8, 40),
            "seed": index,
            "logprobs": 1,
            "stream": pick.random() < 0.8,
            **pick.choice(SETTINGS),
            **extra,
        }
        for index in range(count)
    ]


class Storm:
    def __init__(self, graph, cases, references, requests, seed, pause_seconds):
        self._graph, self._cases, self._references = graph, cases, references
        self._requests, self._seed = requests, seed
        self._strikes = Faults(graph, pause_seconds)
        self._faults_done = threading.Event()
        self._numbers = itertools.count()
        self.report = Report()

    def run(self, faults, clients, kinds):
        pick, strikes = random.Random(self._seed), self._strikes
        kinds = [kind for kind in kinds if kind[0] != "full_disk" or can_mount()]
        plan = [kind for _ in range(faults) for kind in pick.sample(kinds, len(kinds))][:faults]
        plan.sort(key=lambda kind: kind not in EARLY_KINDS)
        for phase in range(PHASES):
            self._faults_done.clear()
            with ThreadPoolExecutor(clients) as threads:
                load = [threads.submit(self._client, (phase + 1) / PHASES) for _ in range(clients)]
                try:
                    for kind, role in plan[
                        phase * faults // PHASES : (phase + 1) * faults // PHASES
                    ]:
                        time.sleep(pick.uniform(1, 2))
                        self.report.faults.append((kind, role, time.monotonic()))
                        getattr(strikes, kind)(f"{role}-{1 if phase else pick.randrange(2)}")
                    time.sleep(2)
                finally:
                    self._faults_done.set()
                for client in load:
                    client.result()
            strikes.wait_for_abandoned_guides()
            self._graph.wait_until_idle(LEASE_SECONDS + 10)
            self._measure()
        return self.report

    def _client(self, share):
        counts = self.report.counts
        while not self._faults_done.is_set() or counts["answered"] < share * self._requests:
            pick = random.Random(f"{self._seed} {next(self._numbers)}")
            index = pick.randrange(len(self._cases))
            if pick.random() < 0.1:
                self._leave_early(self._cases[index], pick)
            else:
                self._check(self._cases[index], self._references[index])

    def _check(self, case, reference):
        times = [time.monotonic()]
        try:
            reply = ask(self._graph, **case, on_chunk=lambda: times.append(time.monotonic()))
        except Exception as error:  # a timeout, that is a hung request, among them
            self.report.problems.append(f"failed {self._when()}: {error!r} for {case}")
        else:
            if reply != reference:
                self.report.problems.append(
                    f"differs {self._when()}: {reply} from {reference} for {case}"
                )
            if case["stream"]:
                self.report.waits.append(max(itertools.pairwise(times), key=lambda w: w[1] - w[0]))
        self.report.counts["answered"] += 1

    def _leave_early(self, case, pick):
        self.report.counts["dropped"] += 1
        options = {"max_tokens": 200, "stream": True, "timeout": pick.uniform(0.005, 0.5)}
        with (
            contextlib.suppress(Exception),
            self._graph.complete(case["prompt"], **options) as stream,
        ):
            list(itertools.islice(stream, pick.randrange(4)))

    def _when(self):
        if not self.report.faults:
            return "before any fault"
        kind, role, when = self.report.faults[-1]
        clock = time.strftime("%H:%M:%S")
        return f"at {clock}, {time.monotonic() - when:.1f} s after {kind} {role}"

    def _measure(self):
        """Every process that is spared, with all that it has started."""
        graph = self._graph
        processes = [("supervisor", psutil.Process(graph.process.pid))]
        for name in SPARED:
            process = graph.process_of(name)
            processes.append((name, process))
            processes += [(f"{name} {_module(p)}", p) for p in process.children(recursive=True)]
        for name, process in processes:
            footprint = process.memory_info().rss, process.num_fds()
            self.report.footprints.setdefault((name, process.pid), []).append(footprint)


def _module(process):
    command = process.cmdline()
    return command[command.index("-m") + 1].rpartition(".")[2] if "-m" in command else "child"


def run_chaos(
    folder,
    model,
    requests,
    faults,
    clients=8,
    seed=0,
    pause_seconds=20,
    args=None,
    extra=None,
    ranks=1,
    kinds=None,
):
    """`args` are for the workers under test, and `extra` goes into every request."""
    size = {"tensor-parallel-size": ranks}
    kinds = kinds or (KINDS if ranks == 1 else KINDS + RANK_KINDS)
    cases = make_cases(min(100, requests), random.Random(seed), extra or {})
    for name in ("reference", "storm"):
        Path(folder, name).mkdir()
    with (
        running_graph(Path(folder, "reference"), model, unsplit(size)) as graph,
        ThreadPoolExecutor(16) as threads,
    ):
        references = list(threads.map(lambda case: ask(graph, **case), cases))
    settings = {"num-kv-blocks": 64, "kv-lease-seconds": LEASE_SECONDS} | size | (args or {})
    workers, home = split(settings, replicas=2, restart="always"), Path(folder, "storm")
    with (
        small_disk(home, DISK_MIB) if can_mount() else contextlib.nullcontext(),
        running_graph(home, model, workers, env={"BATON_RETRY_SECONDS": RETRY_SECONDS}) as graph,
    ):
        try:
            storm = Storm(graph, cases, references, requests, seed, pause_seconds)
            return storm.run(faults, clients, kinds)
        finally:
            Path(folder, "graph.log").write_text(graph.output)


def growth(report):
    """Across the last phase, by when every cache has filled."""
    lasting = {key: sizes for key, sizes in report.footprints.items() if len(sizes) > 1}
    for name in {"supervisor", *SPARED} - {name for name, _ in lasting}:
        yield f"{name} was replaced, although no fault struck it"
    for (name, _), (*_, (bytes_then, then), (bytes_now, now)) in lasting.items():
        if bytes_now > bytes_then * (1 + MEMORY_SLACK) or now > then + DESCRIPTOR_SLACK:
            yield f"{name} grew"


def describe(report):
    yield f"{dict(report.counts)}, {len(report.faults)} faults"
    stalls = defaultdict(list)
    ends = [when for _, _, when in report.faults[1:]] + [time.monotonic()]
    for (kind, role, when), end in zip(report.faults, ends, strict=True):
        during = [to - since for since, to in report.waits if when <= to < end]
        stalls[f"{kind} {role}"].append(max(during, default=0))
    for name, seconds in sorted(stalls.items()):
        median, worst = statistics.median(seconds), max(seconds)
        yield f"{name}: longest silence {median:.2f} s (median), {worst:.2f} s (worst)"
    for (name, _), footprints in report.footprints.items():
        yield f"{name}: " + " -> ".join(
            f"{size / 2**20:.0f} MiB, {fds} descriptors" for size, fds in footprints
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=SMOL, help="`tiny` is the tests' model, slowed down")
    defaults = {"requests": 1000, "faults": 30, "clients": 8, "seed": 0, "ranks": 1}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, folder = vars(parser.parse_args()), tempfile.mkdtemp(prefix="baton-chaos-")
    if options["model"] == "tiny":
        model = save_tiny_model(Path(folder, "model"))
        options |= {"model": model, "args": A_LITTLE_SLOW, "extra": LETTERS}
    report = run_chaos(folder, **options)
    problems = [*report.problems, *growth(report)]
    print(
        *describe(report), *problems, f"{len(problems)} problems; the log is in {folder}", sep="\n"
    )
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
