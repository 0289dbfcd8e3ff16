"""Who goes first, and the bounds that keep anybody from starving."""

import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from baton.contract import End, Request, Sampling, Stopping
from baton.engines.builtin.core import SequenceGroup, fairness
from tests.support.simulation import VOCAB_SIZE, Node, World


class Worker(Node):
    def __init__(self, num_blocks=400, max_batch_size=8, max_num_tokens=16, overlap=False):
        super().__init__(World(0), "only", num_blocks, max_batch_size, max_num_tokens, overlap)

    def send(self, name, length, max_tokens=1, n=1, priority=0.5):
        prompt = tuple(random.Random(name).choices(range(VOCAB_SIZE), k=length))
        asked = Request(name, prompt, Sampling(n=n), Stopping(max_tokens), priority=priority)
        self.engine.send(asked)

    def step(self):
        """The tokens that each request has in the next step."""
        num_steps = len(self.steps)
        while len(self.steps) == num_steps:
            assert self.engine.iterate()
        tokens = Counter()
        for scheduled in self.steps[-1].sequences:
            tokens[self.request_ids[scheduled.seq_id]] += len(scheduled.token_ids)
        return tokens

    def finish(self):
        while self.engine.iterate():
            pass
        return self.ended()

    def ended(self):
        frames = (frame for batch in self.batches for frame in batch.frames)
        return [frame.request_id for frame in frames if isinstance(frame, End)]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_short_prompt_passes_long_ones_between_their_chunks(overlap):
    worker = Worker(overlap=overlap)
    worker.send("long", 200)
    worker.send("next", 200)
    assert worker.step() == {"long": 16}
    worker.send("short", 5, max_tokens=3)
    assert worker.step() == {"short": 5, "long": 11}
    assert [worker.step(), worker.step()] == [{"short": 1, "long": 15}] * 2
    assert worker.finish() == ["short", "long", "next"]


def test_a_prompt_of_similar_length_waits_its_turn():
    worker = Worker()
    worker.send("first", 60)
    worker.send("second", 30)
    assert worker.step() == {"first": 16}
    assert worker.finish() == ["first", "second"]


def test_a_long_prompt_that_is_cached_is_short():
    worker = Worker()
    worker.send("again", 150)
    worker.finish()
    worker.send("long", 100)
    worker.send("again", 150)
    assert worker.step() == {"again": 2, "long": 14}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("num_blocks", [400, 24], ids=["full batch", "full pool"])
def test_a_small_request_gets_its_share_beside_many_choices(overlap, num_blocks):
    worker = Worker(num_blocks, overlap=overlap)
    worker.send("wide", 4, max_tokens=60, n=32)
    for _ in range(14):
        worker.step()
    assert (worker.scheduler.preemptions > 0) == (num_blocks == 24)
    worker.send("small", 6, max_tokens=8)
    assert [worker.step()["small"] for _ in range(8)] == [6] + [1] * 7
    assert worker.finish() == ["small", "wide"]


def test_wide_requests_share_the_places_evenly_and_leave_the_budget_to_prompts():
    worker = Worker(max_batch_size=16)
    worker.send("a", 2, max_tokens=40, n=30)
    worker.send("b", 2, max_tokens=40, n=20)
    worker.step()
    assert worker.step() == {"a": 8, "b": 8}
    worker.send("prompt", 100)
    assert worker.step() == {"a": 1, "b": 1, "prompt": 14}


def test_narrow_requests_keep_their_choices_and_leave_prompts_half_of_the_budget():
    worker = Worker(max_batch_size=32, max_num_tokens=32)
    for name in "abcdef":
        worker.send(name, 2, max_tokens=40, n=4)
    worker.step()
    worker.send("prompt", 100)
    assert worker.step() == {"a": 4, "prompt": 13} | dict.fromkeys("bcdef", 3)


def test_many_wide_prompts_never_sample_more_rows_than_the_warm_up_did():
    worker = Worker(max_num_tokens=64)
    for name in "abcde":
        worker.send(name, 3, n=100)
    assert worker.finish() == list("abcde")
    rows = [sum(len(each.child_ids) for each in step.sequences) for step in worker.steps]
    assert rows == [99] * 5


def test_the_budget_that_no_prompt_can_use_goes_back_to_the_choices():
    worker = Worker(num_blocks=60, max_batch_size=16)
    worker.send("wide", 2, max_tokens=4, n=16, priority=0.9)
    worker.step()
    worker.send("too large", 230)
    assert worker.step() == {"wide": 16}


@pytest.mark.parametrize("max_batch_size", [8, 64], ids=["wide", "narrow"])
def test_in_a_full_pool_equal_requests_take_no_choices_from_each_other(max_batch_size):
    worker = Worker(60, max_batch_size, max_num_tokens=64)
    for name in "abcdefgh":
        worker.send(name, 80, max_tokens=24, n=6)
    assert sorted(worker.finish()) == list("abcdefgh") and worker.scheduler.preemptions > 0
    # One choice at a time would take 1,152 steps, and all six at once 192.
    assert len(worker.steps) < 330


def test_choices_with_nothing_to_compute_run_even_if_admitted_in_a_step_that_is_full():
    worker, asked = Worker(), Request("x", (1,) * 8, Sampling(n=2), Stopping(5), priority=0.1)
    worker.engine.send(replace(asked, phase="prefill"))
    worker.finish()
    ticket = replace(worker.batches[-1].frames[-1].ticket, lease=None)  # as if the pull had failed
    worker.batches.clear()
    worker.engine.send(replace(asked, phase="decode", ticket=ticket))
    for number in range(20):
        worker.send(str(number), 20)
    assert "x" in worker.finish()


def test_a_wide_request_that_waits_for_anothers_choices_holds_up_no_narrow_one():
    worker = Worker(num_blocks=40)
    worker.send("first", 4, max_tokens=60, n=16)
    while not worker.scheduler.deferred:
        worker.step()
    worker.send("second", 2, max_tokens=60, n=4)
    worker.send("narrow", 10)
    assert worker.step()["narrow"] == 10


def test_a_low_priority_makes_a_request_the_victim_only_so_often():
    low, high = (
        SequenceGroup(Request("", (1,), priority=priority), 1).sequences[0] for priority in (0, 1)
    )
    victims = []
    for low.group.times_preempted in range(6):
        victims.append(fairness.next_victim([low, high], 8))
    assert victims == [low] * 4 + [high] * 2


def test_requests_with_equally_few_choices_run_whole():
    worker = Worker(max_batch_size=32, max_num_tokens=64)
    for name in "abcdefghij":
        worker.send(name, 2, max_tokens=5, n=4)
    worker.step()
    assert worker.step() == dict.fromkeys("abcdefgh", 4)


def test_priority_orders_admission():
    worker = Worker(max_batch_size=1)
    for name, priority in (("low", 0.1), ("usual", 0.5), ("high", 0.9), ("usual too", 0.5)):
        worker.send(name, 4, priority=priority)
    assert worker.finish() == ["high", "usual", "usual too", "low"]


def test_the_lowest_priority_is_preempted_even_if_it_is_the_oldest():
    worker = Worker(num_blocks=5)
    worker.send("low", 4, max_tokens=12, priority=0.1)
    worker.step()
    worker.send("high", 4, max_tokens=12, priority=0.9)
    assert worker.finish() == ["high", "low"]
    assert worker.scheduler.preemptions == 1


@pytest.mark.parametrize("seed", range(12))
def test_nothing_starves_under_an_endless_flood_of_urgent_short_requests(seed):
    pick = random.Random(seed)
    worker = Worker(pick.choice([45, 70, 400]), pick.choice([2, 8]), 16, overlap=seed % 2 == 0)
    scheduler, names = worker.scheduler, map(str, itertools.count())
    victims = {f"victim {number}" for number in range(3)}
    passes, turns = Counter(), 0
    while not victims <= set(worker.ended()):
        turns += 1
        assert turns < 3000
        while len(scheduler.waiting) + worker._inbox.qsize() < 4:
            lengths = pick.randint(2, 12), pick.choice([1, 1, 30])
            worker.send(next(names), *lengths, pick.choice([1, 1, 9]), pick.choice([0.5, 0.9]))
        if turns == 5:
            for name in sorted(victims):
                worker.send(name, pick.randint(80, 120), 30, pick.choice([1, 3]), priority=0.1)
        before = {sequence: sequence.num_new_tokens for sequence in scheduler.running}
        oldest = min((each.group for each in scheduler.waiting), key=_arrival, default=None)
        num_steps, preemptions = len(worker.steps), scheduler.preemptions
        worker.engine.iterate()
        if scheduler.preemptions == preemptions:  # or an older one may have come back to wait
            running = {sequence.group for sequence in before}  # a choice that returns passes nobody
            admitted = [
                group for group in scheduler.admitted if group not in running or group is oldest
            ]
            passes[oldest] += list(dict.fromkeys([*admitted, oldest])).index(oldest)
        assert oldest is None or passes[oldest] <= fairness.MAX_PASSES
        if len(worker.steps) > num_steps and seed % 2:
            _assert_shares(before, worker.steps[-1])
    assert max(passes[group] for group in passes if group) > fairness.MAX_PASSES // 2


def _arrival(group):
    return group.arrival


def _assert_shares(new_tokens, step):
    """Each request that streams has a token, and the first prompt a quarter of the prompts'."""
    counts = {scheduled.seq_id: len(scheduled.token_ids) for scheduled in step.sequences}
    stayed = [each for each in new_tokens if each.status == "running" or each.seq_id in counts]
    leads, _ = fairness.leads_and_others(stayed)
    assert all(counts.get(each.seq_id) for each in leads if new_tokens[each] == 1)
    if first := next((each for each in leads if new_tokens[each] > 1), None):
        of_prompts = sum(count for count in counts.values() if count > 1)
        assert counts[first.seq_id] >= min(of_prompts / 4, new_tokens[first])
