"""Runs the built-in engine's collectives between processes, one for each rank."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from baton.concurrency import gather_or_cancel
from baton.doctor.child import Child, ChildError, started
from baton.doctor.findings import Finding, failure, ok

TOPIC = "ranks"
SMALL_BYTES = 2**14  # one token of a 70B model
LARGE_BYTES = {"cpu": 2**23, "cuda": 2**26}
# NVIDIA's images set the first, and the ranks replace the others.
_HARMLESS = {"NCCL_VERSION", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}


class RankReport(msgspec.Struct, frozen=True):
    wrong: list[str]  # the operations whose results were not as expected
    small_seconds: float
    large_seconds: float


async def check_collectives(size: int, gpus: Sequence[str], environ: Mapping[str, str]) -> Finding:
    """On the first `size` of `gpus`, or without any on the CPU."""
    device = "cuda" if gpus else "cpu"
    ranks = f"{size} ranks on {'NCCL' if gpus else 'gloo'}"
    # Each rank sees all the GPUs, as those of a worker do.
    env = {**environ, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    try:
        async with contextlib.AsyncExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-ranks-"))
            shared = [str(size), device, str(Path(folder, "store"))]
            children = [
                await stack.enter_async_context(
                    started("collectives_child", [str(rank), *shared], env)
                )
                for rank in range(size)
            ]
            reports = await gather_or_cancel(map(_report, range(size), children))
    except ChildError as error:
        return failure(TOPIC, f"{ranks} did not finish: {error}", _fix(str(error), environ))
    if wrong := dict.fromkeys(name for report in reports for name in report.wrong):
        text = f"{ranks} gave wrong results for: {', '.join(wrong)}"
        return failure(TOPIC, text, _fix("", environ))
    small = max(report.small_seconds for report in reports)
    large = max(report.large_seconds for report in reports)
    return ok(
        TOPIC,
        f"{ranks} sum in rank order{', also in a CUDA graph' if gpus else ''}: "
        f"{small * 1e6:.0f} microseconds for {SMALL_BYTES // 2**10} KiB, "
        f"{LARGE_BYTES[device] / large / 1e9:.2f} GB/s for {LARGE_BYTES[device] // 2**20} MiB",
    )


async def _report(rank: int, child: Child) -> RankReport:
    try:
        return await child.receive(RankReport)
    except ChildError as error:
        raise ChildError(f"rank {rank}: {error}") from None


def _fix(problem: str, environ: Mapping[str, str]) -> str:
    if "out of memory" in problem.lower():
        return "free 3 GiB on each GPU, or name free ones in CUDA_VISIBLE_DEVICES"
    given = sorted(n for n in environ.keys() - _HARMLESS if n.startswith(("NCCL_", "GLOO_")))
    return (
        (f"try without {', '.join(given)}; " if given else "")
        + "see that the device `lo` is up and that /dev/shm has room (`docker run --shm-size 8g`), "
        "then try NCCL_P2P_DISABLE=1; until then give each worker one GPU"
    )
