"""The locked-memory limit, against which the kernel counts all memory that RDMA registers."""

import re
import resource
from pathlib import Path

from baton.doctor.findings import Finding, ok, warning

_TOPIC = "memlock"
_CAP_IPC_LOCK = 14
_ALL_USER_IDS = ["0", "0", "4294967295"]  # the uid_map of the host's own user namespace
_FIX = (
    "run `ulimit -l unlimited`; start a container with `--ulimit memlock=-1`, give a pod the "
    "capability IPC_LOCK, or set LimitMEMLOCK=infinity for a service"
)


def check_memlock(root: Path = Path("/")) -> Finding:
    # Not /sys/class/infiniband, which also shows a container the devices that it cannot open.
    count = len(list((root / "dev/infiniband").glob("uverbs*")))
    if not count:
        return ok(_TOPIC, "no RDMA device, so the locked-memory limit does not matter")
    devices = "1 RDMA device" if count == 1 else f"{count} RDMA devices"
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return ok(_TOPIC, f"{devices}, and no limit on locked memory")
    if _may_pass_the_limit(root / "proc/self"):
        return ok(_TOPIC, f"{devices}, and CAP_IPC_LOCK lifts the limit on locked memory")
    text = (
        f"{devices}, but only {limit // 1024} KiB of memory may be locked and CAP_IPC_LOCK is "
        "missing, so registering memory for a transfer can fail"
    )
    return warning(_TOPIC, text, _FIX)


def _may_pass_the_limit(process: Path) -> bool:
    """The kernel ignores this capability inside a user namespace, as in a rootless container."""
    users = process / "uid_map"
    if users.exists() and users.read_text().split() != _ALL_USER_IDS:
        return False
    effective = re.search(r"^CapEff:\s*(\w+)", (process / "status").read_text(), re.MULTILINE)
    return effective is not None and bool(int(effective[1], 16) >> _CAP_IPC_LOCK & 1)
