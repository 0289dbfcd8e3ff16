"""Seeded traffic with cancels and faults through small pools: answers and ownership must hold."""

from collections import Counter, defaultdict
from itertools import pairwise

import pytest
from msgspec.structs import replace

from baton.contract import Abort, BlocksStored, ClearCache, End, Request, Sampling, Stopping
from baton.contract.limits import refusal
from baton.engines.builtin.core import PauseLimit, Speculator
from baton.engines.builtin.core.block_hash import event_hash
from tests.support.simulation import (
    VOCAB_SIZE,
    FallibleDrafter,
    Node,
    World,
    expected_scores,
    expected_tokens,
)

REQUESTS = 40


def _tiers(node):
    return [node.pool, node.host.blocks] if node.host else [node.pool]


def _cached_hashes(node):
    return {block_hash for tier in _tiers(node) for block_hash in tier._blocks_of}


class Traffic:
    """Plays the clients and the frontend, and follows each pool as the router would."""

    def __init__(self, seed, fault_rate, num_host_blocks=0):
        self.world = World(seed, fault_rate)
        self.random = pick = self.world.random
        num_blocks = pick.choice([10, 14, 40])
        for name in ("prefill", "decode"):
            limits = pick.choice([1, 3, 8]), pick.choice([5, 16, 64])
            steps = pick.random() < 0.6, (None, 4)[seed % 2]
            Node(self.world, name, num_blocks, *limits, *steps, num_host_blocks)
        self.stems = [pick.choices(range(VOCAB_SIZE), k=24) for _ in range(3)]
        self.requests, self.place, self.aborted = {}, {}, set()
        self.tokens = defaultdict(lambda: defaultdict(list))
        self.next_frame, self.seen = Counter(), Counter()
        self.announced = {name: set() for name in self.world.nodes}

    def run(self):
        for _ in range(20_000):
            if len(self.requests) < REQUESTS and self.random.random() < 0.3:
                self._arrive()
            if self.place and self.random.random() < 0.04:
                request_id = self.random.choice(list(self.place))
                self.aborted.add(request_id)
                self.world.nodes[self.place[request_id]].engine.send(Abort(request_id))
            self._disturb()
            self.world.tick()
            for name, node in self.world.nodes.items():
                while node.batches:
                    self._take(name, node.batches.pop(0))
                assert self.announced[name] == set(map(event_hash, _cached_hashes(node)))
            if len(self.requests) == REQUESTS and not self.place and self._idle():
                return self.seen
        raise AssertionError(f"stuck with {self.place}")

    def _disturb(self):
        pass

    def _idle(self):
        return all(
            tier.num_available == tier.num_blocks and not node.scheduler.sequences
            for node in self.world.nodes.values()
            for tier in _tiers(node)
        )

    def _arrive(self):
        pick = self.random
        prompt = pick.choice(self.stems)[: pick.randint(1, 24)] + [0] * pick.randrange(3)
        sampling = Sampling(n=pick.choice([1, 1, 1, 2, 5]), presence_penalty=pick.choice([0, 0, 1]))
        if len(self.requests) % 3 == 0:
            sampling = replace(sampling, prompt_logprobs=0)
        stopping = Stopping(pick.randint(1, 15), stop_token_ids=pick.choice([(), (3,)]))
        request = Request(str(len(self.requests)), tuple(prompt), sampling, stopping)
        request = replace(request, priority=(0.5, 0.5, 0.1, 0.9)[len(prompt) % 4])
        self.requests[request.request_id] = request
        if pick.random() < 0.7:
            self._send("prefill", replace(request, phase="prefill"))
        else:
            self._send(pick.choice(["prefill", "decode"]), request)

    def _send(self, name, request):
        node = self.world.nodes[name]
        assert refusal(request, node.info) is None
        self.place[request.request_id], self.next_frame[request.request_id] = name, 0
        node.engine.send(request)

    def _take(self, name, batch):
        for event in batch.kv_events:
            if isinstance(event, BlocksStored):
                assert event.parent_hash is None or event.parent_hash in self.announced[name]
                self.announced[name] |= set(event.block_hashes)
            else:
                assert self.announced[name] >= set(event.block_hashes)
                self.announced[name] -= set(event.block_hashes)
        self.seen.update(report.outcome for report in batch.transfers)
        if batch.load is not None:
            assert min(*batch.load.blocks.values(), *batch.load.requests.values()) >= 0
        for frame in batch.frames:
            request_id = frame.request_id
            assert (self.place[request_id], self.next_frame[request_id]) == (name, frame.number)
            self.next_frame[request_id] += 1
            if isinstance(frame, End):
                self._finish(self.requests[request_id], frame)
            else:
                is_first = not self.tokens[request_id][frame.choice]
                scores = expected_scores(self.requests[request_id]) if is_first else None
                assert frame.prompt_logprobs == scores
                self.tokens[request_id][frame.choice] += frame.token_ids

    def _finish(self, request, end):
        del self.place[request.request_id]
        if end.ticket is not None:
            self._send("decode", replace(request, phase="decode", ticket=end.ticket))
            return
        if end.reason == "error":  # stalled reads took the pool, so the frontend would migrate it
            assert self.world.fault_rate and end.failure.kind == "overloaded"
        for choice in range(request.sampling.n):
            got, expected = (
                self.tokens[request.request_id][choice],
                expected_tokens(request, choice),
            )
            if end.reason in ("cancelled", "error"):
                assert end.reason == "error" or request.request_id in self.aborted
                expected = expected[: len(got)]
            assert got == expected


@pytest.mark.parametrize("fault_rate", [0, 0.15])
def test_every_answer_is_right_and_every_block_comes_back(fault_rate):
    seen = Counter()
    for seed in range(60):
        traffic = Traffic(seed, fault_rate)
        try:
            seen += traffic.run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        for node in traffic.world.nodes.values():
            seen["preempted"] += node.scheduler.preemptions
            seen["copied"] += sum(len(step.blocks_to_copy) for step in node.steps)
            for step in node.steps:
                assert sum(len(seq.token_ids) for seq in step.sequences) <= node.info.max_num_tokens
                assert len(step.sequences) <= node.info.max_batch_size
                seen["ahead"] += any(seq.input_pending for seq in step.sequences)
    assert min(seen[each] for each in ("ok", "cancelled", "preempted", "copied", "ahead")) > 50
    assert seen["recomputed"] > 50 if fault_rate else seen["recomputed"] == 0


class TieredTraffic(Traffic):
    """It also cancels requests whose blocks are being copied, and clears the caches."""

    def _disturb(self):
        for name, node in self.world.nodes.items():
            host = node.host.blocks
            assert all(parent in host._hash_of for parent in host._parents.values())
            for copy in node.copier.copies:
                blocks = {in_pool for in_pool, _ in copy.pairs}
                for sequence in node.scheduler.sequences.values():
                    request_id = sequence.group.request.request_id
                    is_open = self.place.get(request_id) == name and request_id not in self.aborted
                    if (
                        is_open
                        and blocks & set(sequence.block_table)
                        and self.random.random() < 0.1
                    ):
                        self.aborted.add(request_id)
                        node.engine.send(Abort(request_id))
                        self.seen[f"cancelled while {copy.direction}"] += 1
                if self.random.random() < 0.01:
                    node.engine.send(ClearCache())
                    self.seen[f"cleared while {copy.direction}"] += 1


@pytest.mark.slow
def test_so_it_is_with_a_host_cache():
    seen = Counter()
    for seed in range(60):
        traffic = TieredTraffic(
            seed, seed % 2 * 0.05, num_host_blocks=(3, 12, 30, 30, 100)[seed % 5]
        )
        nodes = traffic.world.nodes
        if seed % 3 == 0:
            drafter = FallibleDrafter(traffic.random)
            nodes["decode"].scheduler.speculator = Speculator(drafter, 3, 9, 10, False)
        try:
            seen += traffic.run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        for name, node in nodes.items():
            seen += Counter({f"{name} {way}": count for way, count in node.host.copied.items()})
    for way in ("stored", "loaded"):
        assert min(seen[f"{each} {way}"] for each in ("prefill", "decode", "cancelled while")) > 30
        assert seen[f"cleared while {way}"] > 3


class ErraticLimit(PauseLimit):
    def __init__(self, pick):
        super().__init__(1.0, row_multiple=2)
        self._pick = pick

    def record(self, step, seconds):
        rows = sum(len(seq.token_ids) for seq in step.sequences)
        super().record(step, self._pick.uniform(0.1, 1) + self._pick.uniform(0, 0.3) * rows)


def test_so_it_is_with_a_limit_on_pauses_that_no_fit_can_keep():
    num_steps = Counter()
    for seed in range(8):
        for is_limited in (False, True):
            traffic = Traffic(seed, fault_rate=0)
            for node in traffic.world.nodes.values():
                node.scheduler.pause_limit = ErraticLimit(traffic.random) if is_limited else None
            traffic.run()
            for node in traffic.world.nodes.values():
                sizes = [sum(len(seq.token_ids) for seq in step.sequences) for step in node.steps]
                assert max(sizes) <= node.info.max_num_tokens
                num_steps[is_limited] += sum(size > 16 for size in sizes)
    assert num_steps[True] < num_steps[False]


def test_so_it_is_with_drafts():
    seen = Counter()
    for seed in range(40):
        traffic = Traffic(seed, fault_rate=seed % 3 * 0.05)
        drafter = FallibleDrafter(traffic.random)
        for node in traffic.world.nodes.values():
            node.scheduler.speculator = Speculator(drafter, 1 + seed % 7, 9, 10, seed % 2 == 0)
        try:
            traffic.run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        for node in traffic.world.nodes.values():
            seen += Counter(node.scheduler.drafted_tokens, preempted=node.scheduler.preemptions)
            for step in node.steps:
                assert sum(len(seq.token_ids) for seq in step.sequences) <= node.info.max_num_tokens
                assert sum(seq.num_drafts for seq in step.sequences) <= 9
                seen["ahead"] += any(seq.input_pending for seq in step.sequences)
    assert min(seen[each] for each in ("accepted", "rejected", "preempted", "ahead")) > 50


@pytest.mark.parametrize("tokens_per_step", [2, 6])
@pytest.mark.slow
def test_a_step_may_give_several_tokens_for_a_sequence(tokens_per_step):
    num_steps = Counter()
    for seed in range(15):
        for count in (1, tokens_per_step):
            traffic = Traffic(seed, fault_rate=0.1)
            for node in traffic.world.nodes.values():
                node.tokens_per_step = count
            traffic.run()
            num_steps[count] += len(traffic.world.nodes["decode"].steps)
    assert num_steps[tokens_per_step] < num_steps[1]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_prompt_that_is_preempted_half_scored_goes_on_from_its_cached_blocks(overlap):
    node = Node(World(0), "alone", 11, max_batch_size=2, max_num_tokens=3, overlap=overlap)
    scored = Request("scored", (*range(VOCAB_SIZE),) * 3, Sampling(prompt_logprobs=0), Stopping(1))
    node.engine.send(Request("older", (5, 6, 7), stopping=Stopping(14)))
    node.engine.send(scored)
    while node.engine.iterate():
        pass
    spans = [
        (seq.start, seq.end) for step in node.steps for seq in step.sequences if seq.scored_ids
    ]
    (again,) = [start for (_, end), (start, _) in pairwise(spans) if start < end]
    assert node.scheduler.preemptions == 1 and again > 0
    first, _ = [f for batch in node.batches for f in batch.frames if f.request_id == "scored"]
    assert first.prompt_logprobs == expected_scores(scored)
