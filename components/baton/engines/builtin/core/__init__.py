"""The scheduler and its state. Nothing here holds a tensor or reads a clock.

Code outside the engine, such as `baton plan`, uses only the public members of these names.
"""

from baton.engines.builtin.core.block_pool import BlockPool, BlockState
from baton.engines.builtin.core.drafter import Draft, Drafter, NgramDrafter
from baton.engines.builtin.core.host_cache import BlockCopy, Direction, HostCache
from baton.engines.builtin.core.kv_source import KVSource, LoadCallback
from baton.engines.builtin.core.pause_limit import PauseLimit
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
from baton.engines.builtin.core.watched_pool import WatchedPool

__all__ = [
    "BlockCopy",
    "BlockPool",
    "BlockState",
    "Direction",
    "Draft",
    "Drafter",
    "Executor",
    "HostCache",
    "KVSource",
    "LoadCallback",
    "ModelOutput",
    "NewTokens",
    "NgramDrafter",
    "PauseLimit",
    "PendingOutput",
    "SampledToken",
    "ScheduledSequence",
    "Scheduler",
    "SchedulerOutput",
    "Sequence",
    "SequenceGroup",
    "Speculator",
    "WatchedPool",
]
