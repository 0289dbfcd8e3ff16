"""Machines for a test: network namespaces on one bridge, which reach nothing else.

A namespace has no name and lives only while this process holds it, so none is left behind.
"""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import program

ADDRESSES = {"hub": "10.77.0.1", "head": "10.77.0.2", "prefill": "10.77.0.3", "decode": "10.77.0.4"}
NODES = ("head", "prefill", "decode")

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


class Network:
    """`hub` has the bridge, and each of `NODES` one link to it, `eth0`."""

    def __init__(self):
        self._ip, self._nft = program("ip", "iproute2"), program("nft", "nftables")
        self._spaces = {name: _new_namespace() for name in ADDRESSES}
        self._configure("hub", "link add name eth0 type bridge")
        for name in NODES:
            space = f"/proc/{os.getpid()}/fd/{self._spaces[name]}"
            pair = f"link add name to-{name} type veth peer name eth0 netns {space}"
            self._configure("hub", pair, f"link set to-{name} master eth0 up")
        for name, address in ADDRESSES.items():
            self._configure(name, f"address add {address}/24 dev eth0", "link set eth0 up")
            self._configure(name, "link set lo up")

    def close(self):
        for descriptor in self._spaces.values():
            os.close(descriptor)

    @contextlib.contextmanager
    def on(self, name):
        """This thread, and the sockets, threads and processes that it makes, are there."""
        with _returning():
            assert _libc.setns(self._spaces[name], _CLONE_NEWNET) == 0
            yield

    @contextlib.contextmanager
    def cut(self, one, other):
        """Packets between the two vanish without a word."""
        rules = (
            "table inet cut {\n"
            f"chain in {{ type filter hook input priority 0; ip saddr {ADDRESSES[other]} drop; }}\n"
            "}\n"
        )
        back = rules.replace(ADDRESSES[other], ADDRESSES[one])
        self._run(one, self._nft, "-f", "-", text=rules)
        self._run(other, self._nft, "-f", "-", text=back)
        try:
            yield
        finally:
            for name in (one, other):
                self._run(name, self._nft, "delete", "table", "inet", "cut")

    def link_bytes(self, name):
        """What its link has received and sent."""
        with self.on(name):
            lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
        counts = next(line for line in lines if "eth0:" in line).partition(":")[2].split()
        return int(counts[0]), int(counts[8])

    def listeners(self, name):
        """The addresses of its listening TCP sockets."""
        listing = self._run(name, program("ss", "iproute2"), "-Hltn")
        return {line.split()[3].rpartition(":")[0] for line in listing.splitlines()}

    def _configure(self, name, *commands):
        self._run(name, self._ip, "-batch", "-", text="\n".join(commands) + "\n")

    def _run(self, name, *command, text=None):
        with self.on(name):
            result = subprocess.run(command, input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout


@contextlib.contextmanager
def _returning():
    home = os.open(_OWN, os.O_RDONLY)
    try:
        yield
    finally:
        _libc.setns(home, _CLONE_NEWNET)
        os.close(home)


def _new_namespace():
    with _returning():
        if _libc.unshare(_CLONE_NEWNET) == 0:
            return os.open(_OWN, os.O_RDONLY)
        reason = f"network namespaces need root ({os.strerror(ctypes.get_errno())})"
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
