"""From the flags to the sizes of worker and the layouts that are worth simulating."""

import argparse
import itertools
from collections.abc import Iterator, Mapping, Sequence

from baton.errors import BatonError
from baton.planner.collectives import Collectives, Interconnect
from baton.planner.profile import Profile
from baton.planner.scenario import ClusterLayout
from baton.planner.worker_type import WorkerType

_UNSPLIT_BUDGETS = 6  # each half of the last


def worker_types(
    arguments: argparse.Namespace, profiles: Sequence[Profile]
) -> dict[int, WorkerType]:
    """By size, for those that fit on the GPUs. `profiles` are in rising size."""
    if (least := profiles[0].size) > arguments.gpus:
        raise BatonError(
            f"--gpus is {arguments.gpus}, and the smallest measured worker of "
            f"{profiles[0].description} takes {least}"
        )
    link = Interconnect(arguments.collective_latency / 1e6, arguments.collective_speed * 1e9)
    return {
        profile.size: WorkerType(
            profile,
            arguments.num_kv_blocks or profile.engine.num_blocks or 0,
            arguments.max_batch_size or profile.engine.max_batch_size,
            _collectives(profile, link),
        )
        for profile in profiles
        if profile.size <= arguments.gpus
    }


def _collectives(profile: Profile, link: Interconnect) -> Collectives | None:
    if profile.share is None:
        return None
    return Collectives(link, profile.size, profile.share, profile.flags.get("numerics") != "fast")


def with_room_for(tokens: int, types: Mapping[int, WorkerType]) -> dict[int, WorkerType]:
    """The sizes that can serve a request of that length."""
    if tokens > (most := max(each.max_request_tokens for each in types.values())):
        raise BatonError(
            f"a request has {tokens:,} tokens, and a worker's context and KV cache "
            f"hold {most:,}; shorten it (for a trace, with --max-input-tokens)"
        )
    return {size: each for size, each in types.items() if tokens <= each.max_request_tokens}


def all_layouts(
    arguments: argparse.Namespace, types: Mapping[int, WorkerType]
) -> list[ClusterLayout]:
    """The unsplit ones, and then the ratios of each pair of sizes in rising order."""
    gpus, smallest = arguments.gpus, min(types)
    if (most := max(arguments.prefill_workers or [0])) >= gpus // smallest:
        raise BatonError(f"--prefill-workers {most} leaves none of {gpus} for decode")
    layouts = [
        ClusterLayout("unsplit", 0, gpus // size, budget, size, size)
        for size, each in types.items()
        for budget in sorted(set(arguments.unsplit_tokens or _halved_budgets(each)))
    ]
    for sizes in itertools.product(types, repeat=2):
        measured = min(types[size].profile.engine.max_num_tokens for size in sizes)
        layouts += [
            ClusterLayout("fixed", *counts, arguments.max_num_tokens or measured, *sizes)
            for counts in _ratios(gpus, sizes[0], sizes[1], arguments.prefill_workers)
        ]
    return layouts


def _halved_budgets(worker: WorkerType) -> list[int]:
    measured = worker.profile.engine.max_num_tokens
    halves = [measured // 2**n for n in range(_UNSPLIT_BUDGETS)]
    return [budget for budget in halves if budget >= worker.max_batch_size] or [measured]


def _ratios(
    gpus: int, prefill_size: int, decode_size: int, chosen: Sequence[int] | None
) -> Iterator[tuple[int, int]]:
    """Unless it was chosen, a ratio is left out if its idle GPUs would hold another worker."""
    for prefill in sorted(set(chosen or range(1, gpus))):
        decode, idle = divmod(gpus - prefill * prefill_size, decode_size)
        if decode > 0 and (chosen or idle < prefill_size):
            yield prefill, decode
