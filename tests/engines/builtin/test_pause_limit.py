"""The scheduler under a limit on pauses, with step times that are made up and not waited for."""

import logging
import random

import numpy as np
import pytest

from baton.arithmetic import ceil_div
from baton.contract import Request, Sampling, Stopping
from baton.engines.builtin.core import BlockPool, PauseLimit, SampledToken, Scheduler, SequenceGroup
from baton.engines.builtin.core.pause_limit import MIN_PROMPT_TOKENS

LIMIT = 0.025


def gpu_seconds(step):
    """Not linear, as the engine's fit is: rows are padded, and few cost no more than one."""
    rows = ceil_div(sum(len(seq.token_ids) for seq in step.sequences), 64) * 64
    keys = sum(seq.start for seq in step.sequences)
    pairs = sum(seq.end**2 - seq.start**2 for seq in step.sequences if seq.is_prefill) / 2
    return max(0.0045, 0.002 + rows * 21e-6) + keys * 32e-9 + pairs * 1.4e-9


class Run:
    def __init__(self, limit=LIMIT, budget=8192, seconds=gpu_seconds):
        pause_limit = None if limit is None else PauseLimit(limit, row_multiple=64)
        pool = BlockPool(9000, 32)
        self.scheduler = Scheduler(pool, 256, budget, False, pause_limit=pause_limit)
        self.seconds, self._noise = seconds, random.Random(0)

    def add(self, length, max_tokens, n=1):
        request = Request("", (0,) * length, Sampling(n=n), Stopping(max_tokens))
        self.scheduler.add(SequenceGroup(request, max_tokens))

    def step(self):
        """Its seconds, and its prompt tokens."""
        scheduler = self.scheduler
        self.last = step = scheduler.schedule()
        seconds = self.seconds(step) * self._noise.uniform(0.95, 1.05)
        if scheduler.pause_limit is not None:
            scheduler.pause_limit.record(step, seconds)
        output = dict.fromkeys(scheduler.sequences, (SampledToken(0),))
        for group, sequences in scheduler.update_from_output(step, output).items():
            for sequence in sequences:
                group.append(sequence, 0, None)
                if sequence.finish_reason:
                    scheduler.finish(sequence)
        return seconds, sum(len(seq.token_ids) for seq in step.sequences if seq.is_prefill)

    def beside_streams(self, num_streams=16, length=8000, prompts=6):
        """The time of each step, and prompt tokens a second."""
        for _ in range(num_streams):
            self.add(128, 3000)
        while self.step()[1]:
            pass
        for _ in range(prompts):
            self.add(length, 1)
        times = []
        while len(self.scheduler.sequences) > num_streams:
            times.append(self.step()[0])
        return times, prompts * length / sum(times)


@pytest.mark.parametrize(("num_streams", "length"), [(1, 8000), (16, 8000), (64, 300), (16, 30000)])
def test_it_keeps_the_limit_from_a_cold_start_and_loses_little_to_the_best_budget(
    num_streams, length
):
    load = num_streams, length, 60_000 // length // (1 if length > 1000 else 2)
    times, rate = Run().beside_streams(*load)
    assert np.quantile(times, 0.99) <= 1.2 * LIMIT
    fixed = [Run(None, budget).beside_streams(*load) for budget in range(256, 1281, 128)]
    assert rate >= 0.9 * max(rate for times, rate in fixed if max(times) <= 1.2 * LIMIT)


def test_it_follows_a_device_that_slows_down_and_shrugs_off_one_stall():
    run = Run()
    _, usual_rate = run.beside_streams()
    run.scheduler.pause_limit.record(run.last, 30.0)
    run.add(60_000, 1)
    assert sum(run.step()[1] for _ in range(5)) > 0.8 * usual_rate * 5 * LIMIT
    run.seconds = lambda step: 2 * gpu_seconds(step)
    times = [run.step()[0] for _ in range(60)]
    assert times[0] > 1.5 * LIMIT and max(times[10:]) <= 1.2 * LIMIT


def test_with_no_stream_a_step_is_longer_until_a_short_prompt_passes():
    run = Run()
    run.add(100_000, 1)
    assert 3 * LIMIT < max(run.step()[0] for _ in range(14)) < 4.8 * LIMIT
    run.add(20, 8)
    first, *others = (run.step()[0] for _ in range(8))
    assert first < 1.5 * LIMIT and max(others) <= 1.2 * LIMIT


def test_choices_count_as_streams_while_their_prompts_last_step_is_in_flight():
    run = Run()
    run.add(100_000, 1)
    for _ in range(14):
        run.step()
    run.add(20, 8, n=2)
    run.scheduler.schedule()
    assert gpu_seconds(run.scheduler.schedule()) <= 1.2 * LIMIT


def test_the_time_to_fork_many_choices_is_not_laid_on_the_next_prompt():
    def seconds(step):
        rows = sum(len(seq.token_ids) + len(seq.child_ids) for seq in step.sequences)
        return 0.005 + 0.001 * rows

    run = Run(seconds=seconds)
    for n in (1, 128):
        run.add(12, 8 if n == 1 else 100, n)
        for _ in range(8):
            run.step()
    run.add(14, 8)
    assert run.step()[1] == 14


def test_further_choices_take_only_the_time_that_is_left_even_at_first():
    run = Run(seconds=lambda step: 0.005 + 0.001 * sum(len(s.token_ids) for s in step.sequences))
    run.add(4, 100, n=128)
    times = [run.step()[0] for _ in range(20)]
    assert min(times[5:]) > 0.8 * LIMIT and max(times) <= 1.2 * LIMIT


def test_a_limit_out_of_reach_still_lets_prompts_through_and_is_logged_once(caplog):
    run = Run(limit=0.001)
    run.add(4, 400)
    run.step()
    run.add(4000, 1)
    with caplog.at_level(logging.WARNING):
        assert {run.step()[1] for _ in range(250)} == {MIN_PROMPT_TOKENS}
    (message,) = caplog.messages
    assert "--max-pause-ms 1 cannot be kept" in message
