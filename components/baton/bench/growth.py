"""How the engine's own work grows with the prompt, the queue and the pool. It runs no model.

python -m baton.bench.growth
"""

import random
import time
import tracemalloc
from queue import Queue
from typing import NamedTuple

from baton.contract import EngineInfo, Layout, Request, Stopping
from baton.engines.builtin.core import (
    BlockPool,
    ModelOutput,
    SampledToken,
    Scheduler,
    SchedulerOutput,
)
from baton.engines.builtin.engine import BuiltinEngine
from baton.engines.builtin.executor.batch import BatchBuilder
from baton.engines.builtin.sampling.processor_builder import LogitsProcessorBuilder

_BLOCK_SIZE, _BATCH_SIZE, _BUDGET, _OUTPUT_TOKENS = 32, 64, 8192, 128


class Load(NamedTuple):
    prompt_tokens: int = 1024
    requests: int = 256
    blocks: int = 24_000


LOADS = {
    "usual": Load(),
    "10 times the prompt": Load(prompt_tokens=10_240),
    "10 times the queue": Load(requests=2560),
    "10 times the pool": Load(blocks=240_000),
}


class _NoModel:
    """Does a runner's work on the host, and samples token 0."""

    steps = 0

    def execute(self, step: SchedulerOutput, sequences: object) -> "_NoModel":
        self.steps += 1
        self._step = step
        builder = BatchBuilder(step.sequences, _BLOCK_SIZE, exact=True)
        builder.pack(builder.shape)
        return self

    def wait(self) -> ModelOutput:
        return {scheduled.seq_id: [SampledToken(0)] for scheduled in self._step.sequences}


def step_seconds(load: Load) -> float:
    """Processor time for each step, over a run in which every request arrives at the start."""
    info = EngineInfo(
        Layout("", "", "", _BLOCK_SIZE), "", 256, 2**20, _BATCH_SIZE, _BUDGET, load.blocks
    )
    scheduler = Scheduler(BlockPool(load.blocks, _BLOCK_SIZE), _BATCH_SIZE, _BUDGET)
    runner, builder = _NoModel(), LogitsProcessorBuilder("")
    engine = BuiltinEngine(info, scheduler, runner, builder, None, Queue(), lambda _: None, False)
    for index in range(load.requests):
        prompt = tuple(random.Random(index).randbytes(load.prompt_tokens))
        engine.send(Request(str(index), prompt, stopping=Stopping(_OUTPUT_TOKENS)))
    started = time.process_time()
    while engine.iterate():
        pass
    return (time.process_time() - started) / runner.steps


def peak_bytes(load: Load) -> int:
    tracemalloc.start()
    try:
        step_seconds(load)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


if __name__ == "__main__":
    for name, load in LOADS.items():
        print(
            f"{name}: {step_seconds(load) * 1e3:.2f} ms a step, {peak_bytes(load) / 2**20:.0f} MiB"
        )
