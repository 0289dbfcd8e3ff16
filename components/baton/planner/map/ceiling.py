"""A rate that a layout cannot exceed: what it would serve if no request ever queued. Pure."""

import math
from collections.abc import Mapping

from baton.bench.workloads.synthetic import LengthRange
from baton.planner.scenario import ClusterLayout
from baton.planner.worker_type import WorkerType

_MARGIN = 1.05  # a run of limited length can hide a small backlog


def ceiling(
    types: Mapping[int, WorkerType],
    layout: ClusterLayout,
    prompt: int,
    output: LengthRange,
    itl: float,
) -> float:
    """In requests a second. `itl` limits the seconds between tokens."""
    decode, budget = types[layout.decode_size], layout.max_num_tokens
    room = decode.num_kv_blocks * decode.profile.engine.layout.block_size // prompt
    is_split, rate = layout.kind != "unsplit", 0.0
    for streams in range(1, min(decode.max_batch_size, budget, room) + 1):
        step = decode.step_seconds(streams, streams * prompt)
        added = 0 if is_split else _prompt_seconds(decode, prompt, budget, streams)
        seconds = added + (output.low - 1) * step / streams  # of a worker's time, for one request
        rate = max(rate, layout.decode / seconds if seconds > 0 else math.inf)
        # The number of streams varies, so the first that is too slow still counts.
        if step + added * streams / output.high > itl:
            break
    if is_split or math.isinf(rate):
        workers = layout.prefill or layout.decode
        rate = min(rate, workers / _prompt_seconds(types[layout.prefill_size], prompt, budget, 0))
    return rate * _MARGIN


def _prompt_seconds(worker: WorkerType, prompt: int, budget: int, streams: int) -> float:
    """What it adds to the streams' steps, alone or beside other prompts, whichever is less."""
    cached, tokens = streams * prompt, max(budget - streams, 1)
    size = min(tokens, prompt)
    start = (prompt - size) // 2  # attention grows evenly, so the middle chunk has the mean
    alone = worker.step_seconds(streams, cached) if streams else 0
    added = min(
        (worker.step_seconds(streams, cached, [(start, start + size)] * count) - alone) / count
        for count in (1, tokens // size)
    )
    return added * prompt / size
