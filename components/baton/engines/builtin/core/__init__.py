"""The scheduler and its state. Nothing here holds a tensor or reads a clock.

Code outside the engine, such as `baton plan`, uses only the public members of these names.
"""

from baton.engines.builtin.core.block_pool import BlockPool, BlockState
from baton.engines.builtin.core.drafter import Draft, Drafter, NgramDrafter
from baton.engines.builtin.core.kv_source import KVSource, LoadCallback
from baton.engines.builtin.core.scheduler import NewTokens, Scheduler
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup
from baton.engines.builtin.core.speculation import Speculator
from baton.engines.builtin.core.step import (
    Executor,
    ModelOutput,
    PendingOutput,
    SampledToken,
    ScheduledSequence,
    SchedulerOutput,
)

__all__ = [
    "BlockPool",
    "BlockState",
    "Draft",
    "Drafter",
    "Executor",
    "KVSource",
    "LoadCallback",
    "ModelOutput",
    "NewTokens",
    "NgramDrafter",
    "PendingOutput",
    "SampledToken",
    "ScheduledSequence",
    "Scheduler",
    "SchedulerOutput",
    "Sequence",
    "SequenceGroup",
    "Speculator",
]
