"""Runs each kind of step once, so that no request pays for a compile or an allocation."""

from collections.abc import Iterator

from baton.contract import Request, Sampling, Stopping
from baton.contract.limits import MAX_CHOICES
from baton.engines.builtin.core.sequence import SequenceGroup
from baton.engines.builtin.core.step import Chunk, Step
from baton.engines.builtin.executor.model_runner import ModelRunner
from baton.engines.builtin.models.decoder import Decoder

_GREEDY = Sampling(temperature=0)
_FILTERED = Sampling(top_k=2, top_p=0.5, min_p=0.1, logprobs=1)
_STEERED = Sampling(top_p=0.5, logprobs=1, repetition_penalty=1.1, allowed_token_ids=(0, 1))
_BANNING = Sampling(banned_sequences=((0,),))


def warm_up(decoder: Decoder, block_size: int, max_batch_size: int, max_num_tokens: int) -> None:
    """On a GPU the steps include the largest possible, which shows how much memory they take."""
    runner = ModelRunner(decoder, decoder.new_cache(1, block_size))
    context = decoder.config.context

    def run(lengths: list[int], sampling: Sampling, fed_from: int | None = None) -> None:
        runner.launch(
            Step([_chunk(each, block_size, sampling, fed_from) for each in lengths])
        ).wait()

    if decoder.device.type == "cpu":
        run([min(2, context)], _STEERED)
        return
    # cuBLAS has other kernels for other sizes, and loads each when it is first used.
    for tokens in _falling(max_num_tokens):
        run([min(context, left) for left in range(tokens, 0, -context)][::-1], _GREEDY)
    for rows in (max_batch_size + MAX_CHOICES, 2, 1):
        for sampling in (_STEERED, _FILTERED, _BANNING, _GREEDY):
            run([1] * rows, sampling, fed_from=0)


def _falling(size: int) -> Iterator[int]:
    while size > 1:
        yield size
        size = size * 3 // 4
    yield 1


def _chunk(length: int, block_size: int, sampling: Sampling, fed_from: int | None) -> Chunk:
    group = SequenceGroup(Request("warm-up", (0,) * length, sampling, Stopping(1)), output_limit=1)
    (sequence,) = group.sequences
    sequence.blocks = [0] * -(-length // block_size)  # the results do not matter
    return Chunk(sequence, 0, length, (sequence,), fed_from)
