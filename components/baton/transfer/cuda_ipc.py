"""Keeps a peer's GPU pool mapped for as long as that peer lives, and no longer.

UCX's own cache of mappings never lets go, so a dead prefill worker's pool would stay allocated and
its successor would not fit. Baton turns that cache off and holds one reference itself, which makes
the mapping that UCX opens for each read a mere count.
"""

import ctypes
import functools
from pathlib import Path

_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


def export(address: int) -> bytes:
    """What a peer passes to `map_pool`; empty for memory that cannot be shared this way."""
    handle = _Handle()
    failed = _driver().cuIpcGetMemHandle(ctypes.byref(handle), ctypes.c_uint64(address))
    return b"" if failed else _host() + bytes(handle)


def map_pool(exported: bytes) -> int | None:
    """The mapping's address, or None for a pool on another host or out of this GPU's reach."""
    size = ctypes.sizeof(_Handle)
    if exported[:-size] != _host():
        return None
    address, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(exported[-size:])
    failed = _driver().cuIpcOpenMemHandle_v2(ctypes.byref(address), handle, _LAZY_PEER_ACCESS)
    return None if failed else address.value


def unmap_pool(address: int) -> None:
    _driver().cuIpcCloseMemHandle(ctypes.c_uint64(address))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _host() -> bytes:
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()
