"""Runs each kind of step once, so that no request pays for a compile or an allocation."""

from baton.contract import Request, Sampling, Stopping
from baton.contract.limits import MAX_CHOICES
from baton.engines.builtin.job import Job
from baton.engines.builtin.model.decoder import Decoder
from baton.engines.builtin.runner import ModelRunner
from baton.engines.builtin.step import Chunk, Step

_EVERY_OPTION = Sampling(top_k=2, top_p=0.5, min_p=0.1, logprobs=1, repetition_penalty=1.1)


def warm_up(decoder: Decoder, block_size: int, max_batch_size: int, max_num_tokens: int) -> None:
    """On a GPU the steps are the largest possible, which shows how much memory they take."""
    runner = ModelRunner(decoder, decoder.new_cache(1, block_size))
    context = decoder.config.context
    if decoder.device.type == "cpu":
        runner.launch(Step([_chunk(min(2, context), block_size)])).wait()
        return
    lengths = [min(context, left) for left in range(max_num_tokens, 0, -context)]
    runner.launch(Step([_chunk(length, block_size) for length in reversed(lengths)])).wait()
    rows = max(max_batch_size, MAX_CHOICES)
    runner.launch(Step([_chunk(1, block_size) for _ in range(rows)])).wait()


def _chunk(length: int, block_size: int) -> Chunk:
    job = Job(
        Request("warm-up", (0,) * length, _EVERY_OPTION, Stopping(1, 1, (0,))), output_limit=1
    )
    job.reads_history = True
    (sequence,) = job.sequences
    sequence.blocks = [0] * -(-length // block_size)  # the results do not matter
    return Chunk(sequence, 0, length, (sequence,), None)
