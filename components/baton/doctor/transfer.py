"""Moves blocks between two processes over NIXL, and judges the path that they took."""

import statistics
from collections.abc import Mapping, Sequence

import msgspec

from baton.contract import Lease
from baton.doctor.child import ChildError, started
from baton.doctor.findings import Finding, failure, ok, warning
from baton.runtime.ucx import Transport, read_transport

BLOCK_BYTES = 4 * 2**20  # 32 tokens of an 8B model
BLOCKS = {"cpu": 16, "cuda": 64}

_TOPIC = "transfer"
# Well under any PCIe link, and well over a copy through the host.
_SLOW_GPU_BYTES_PER_SECOND = 2e9


class Timing(msgspec.Struct, frozen=True):
    num_bytes: int
    seconds: list[float]


async def check_transfer(gpus: Sequence[str], environ: Mapping[str, str]) -> Finding:
    """Between the first two of `gpus`, within the only one, or in host memory without any."""
    device = "cuda" if gpus else "cpu"
    # Each side sees its own GPU alone, as the workers of a graph do.
    first = gpus[0] if gpus else ""
    second = gpus[1] if len(gpus) > 1 else first
    ours = {**environ, "CUDA_VISIBLE_DEVICES": first}
    theirs = {**environ, "CUDA_VISIBLE_DEVICES": second, "UCX_PROTO_INFO": "y"}
    theirs.pop("UCX_LOG_FILE", None)  # the tables would go there
    memory = f"GPU {first} to GPU {second}" if gpus else "host memory"
    try:
        async with (
            started("transfer_child", ["source", device], ours) as source,
            started("transfer_child", ["target", device], theirs) as target,
        ):
            lease = await source.receive(Lease)
            target.process.write(msgspec.json.encode(lease) + b"\n")
            timing = await target.receive(Timing)
    except ChildError as error:
        text = f"NIXL moved nothing between two processes ({memory}): {error}"
        return failure(_TOPIC, text, _failure_fix(str(error), environ))
    transport = read_transport(target.lines, "cuda" if gpus else "host", BLOCK_BYTES)
    return judge(memory, bool(gpus), timing, transport, environ)


def judge(
    memory: str,
    on_gpu: bool,
    timing: Timing,
    transport: Transport | None,
    environ: Mapping[str, str],
) -> Finding:
    speed = timing.num_bytes / statistics.median(timing.seconds)
    path = (
        f"{transport.name} ({transport.protocol})" if transport else "a path that UCX did not name"
    )
    text = (
        f"{speed / 1e9:.2f} GB/s over {path}: {timing.num_bytes // 2**20} MiB, {memory}, "
        "between two processes"
    )
    if (transport and not transport.is_direct) or (on_gpu and speed < _SLOW_GPU_BYTES_PER_SECOND):
        return warning(_TOPIC, f"{text}. NIXL fell back to a slow path", _slow_fix(on_gpu, environ))
    return ok(_TOPIC, text)


def _slow_fix(on_gpu: bool, environ: Mapping[str, str]) -> str:
    zero_copy = environ.get("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
    if on_gpu and zero_copy.lower() not in ("on", "y", "yes", "1"):
        return "unset UCX_CUDA_IPC_ENABLE_GET_ZCOPY, or set it to `on`"
    if "UCX_TLS" in environ:
        needed = "cuda_ipc and cuda_copy" if on_gpu else "cma"
        return f"unset UCX_TLS, or let it allow {needed}"
    if not on_gpu:
        return (
            "let the processes read each other's memory: start a container with "
            "`--cap-add SYS_PTRACE`, or set the sysctl kernel.yama.ptrace_scope to 0 or 1"
        )
    if "expandable_segments:true" in _allocator_settings(environ):
        return "take expandable_segments out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF"
    return (
        "see that `nvidia-smi topo -p2p r` says OK for these GPUs, that they are not MIG slices, "
        "and that no other program keeps them busy"
    )


def _allocator_settings(environ: Mapping[str, str]) -> str:
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    return ",".join(environ.get(name, "") for name in names).lower()


def _failure_fix(problem: str, environ: Mapping[str, str]) -> str:
    if "out of memory" in problem.lower():
        return "free 1 GiB on each GPU, or name free ones in CUDA_VISIBLE_DEVICES"
    if given := sorted(name for name in environ if name.startswith(("UCX_", "NIXL_"))):
        return f"try without {', '.join(given)}; `ip link` lists the devices that UCX can be given"
    return (
        "see that the device `lo` is up, and reinstall nixl; until then decode recomputes prompts"
    )
