"""The scheduler's policy, step by step. test_simulation.py covers its safety."""

import pytest

from baton.contract import Guide, Request, Sampling, Stopping
from baton.engines.builtin.core import SequenceGroup
from tests.support.simulation import Node, World


def node(num_blocks=64, max_batch_size=8, max_num_tokens=16, overlap=False, short_step=None):
    return Node(World(0), "only", num_blocks, max_batch_size, max_num_tokens, overlap, short_step)


def send(engine, name, length, max_tokens, n=1):
    prompt = (ord(name) % 12,) * length
    engine.engine.send(Request(name, prompt, Sampling(n=n), Stopping(max_tokens)))


def steps_until_idle(engine):
    start = len(engine.steps)
    while engine.engine.iterate():
        pass
    return [
        [(engine.request_ids[seq.seq_id], seq.start, seq.end) for seq in step.sequences]
        for step in engine.steps[start:]
    ]


def test_a_long_prompt_is_chunked_around_a_running_stream():
    engine = node()
    send(engine, "a", 4, 4)
    send(engine, "b", 35, 1)
    assert steps_until_idle(engine) == [
        [("a", 0, 4), ("b", 0, 12)],
        [("a", 4, 5), ("b", 12, 27)],
        [("a", 5, 6), ("b", 27, 35)],
        [("a", 6, 7)],
    ]


def step_sizes(engine):
    return [sum(end - start for _, start, end in step) for step in steps_until_idle(engine)]


@pytest.mark.parametrize(
    ("streams", "prompts", "first_sizes"),
    [
        (0, [20], [20]),
        (1, [40], [16, 16, 11]),
        (3, [50], [40, 16]),  # most of a step is left for prompts
        (1, [100] * 6, [24, 24, 24, 16]),
        (1, [100] * 18, [48, 48]),
    ],
)
def test_steps_are_short_while_streams_run_and_grow_with_the_queue(streams, prompts, first_sizes):
    engine = node(num_blocks=400, max_batch_size=16, max_num_tokens=48, short_step=8)
    for name in "vwxyz"[:streams]:
        send(engine, name, 2, 40)
    engine.engine.iterate()
    for name, length in zip("abcdefghijklmnopqr", prompts, strict=False):
        send(engine, name, length, 1)
    assert step_sizes(engine)[: len(first_sizes)] == first_sizes


def test_a_waiting_request_takes_the_first_free_seat():
    engine = node(max_batch_size=2)
    for name, max_tokens in (("a", 1), ("b", 2), ("c", 1)):
        send(engine, name, 2, max_tokens)
    assert steps_until_idle(engine) == [[("a", 0, 2), ("b", 0, 2)], [("b", 2, 3), ("c", 0, 2)]]


def test_a_cached_prompt_computes_its_last_block_again():
    engine = node()
    for expected_start in (0, 8):
        send(engine, "a", 12, 1)
        assert steps_until_idle(engine) == [[("a", expected_start, 12)]]


def test_the_youngest_is_preempted_and_recomputed():
    engine = node(num_blocks=4)
    send(engine, "a", 4, 12)
    send(engine, "b", 4, 6)
    steps = steps_until_idle(engine)
    assert steps[4:6] == [[("a", 7, 8), ("b", 7, 8)], [("a", 8, 9)]]
    assert steps[-1] == [("b", 0, 9)]
    assert engine.scheduler.preemptions == 1


def test_choices_share_one_computation_of_the_prompt():
    engine = node()
    send(engine, "a", 10, 2, n=3)
    assert steps_until_idle(engine) == [[("a", 0, 10)], [("a", 10, 11)] * 3]


def test_with_overlap_a_step_is_launched_before_its_input_is_known():
    engine = node(overlap=True)
    send(engine, "a", 4, 3)
    assert steps_until_idle(engine) == [[("a", 0, 4)], [("a", 4, 5)], [("a", 5, 6)]]
    assert [step.sequences[0].input_pending for step in engine.steps] == [False, True, True]


def test_many_choices_need_one_free_place_and_then_take_turns():
    engine = node(max_batch_size=2)
    send(engine, "a", 2, 3)
    send(engine, "b", 2, 2, n=3)
    assert [[name for name, _, _ in step] for step in steps_until_idle(engine)] == [
        ["a", "b"],
        ["a", "b"],
        ["a", "b"],
        ["b"],
    ]


def test_a_preempted_sequence_draws_nothing_until_it_has_its_mask():
    scheduler = node().scheduler
    group = SequenceGroup(Request("a", (1, 2), Sampling(guide=Guide("regex", "a+"))), max_tokens=9)
    (sequence,) = group.sequences
    sequence.mask = b"first"
    scheduler.add(group)
    scheduler.update_from_output(scheduler.schedule(), {sequence.seq_id: []})
    group.append(sequence, 3, None)
    assert scheduler.schedule() is None
    scheduler.requeue(sequence)
    assert [scheduler.schedule(), scheduler.schedule()] == [None, None]
    sequence.mask = b"second"
    assert [(seq.end, seq.num_logits) for seq in scheduler.schedule().sequences] == [(3, 1)]


class OneShotSource:
    """It offers the first 8 tokens of any sequence, once."""

    def __init__(self):
        self.loads = []

    def num_matched_tokens(self, sequence, start):
        return None if self.loads else 8 - start

    def load(self, sequence, start, end, on_done):
        self.loads.append((start, end, on_done))


@pytest.mark.parametrize(("succeeds", "first_computed"), [(True, 8), (False, 4)])
def test_what_neither_the_cache_nor_a_source_supplies_is_computed(succeeds, first_computed):
    engine, source = node(), OneShotSource()
    send(engine, "a", 5, 1)
    steps_until_idle(engine)
    engine.scheduler.kv_sources.append(source)
    send(engine, "a", 11, 1)
    assert steps_until_idle(engine) == []
    ((start, end, on_done),) = source.loads
    assert (start, end) == (4, 8)
    on_done(succeeds)
    assert steps_until_idle(engine) == [[("a", first_computed, 11)]]
