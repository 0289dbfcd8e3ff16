"""RDMA for a worker's container: the devices, and the right to lock the memory that they read."""

import re
from typing import NamedTuple, Self

from baton.errors import BatonError
from baton.graph.render.containers import GPU_RESOURCE
from baton.graph.render.manifests import Manifest

_REQUEST = re.compile(
    r"([a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?/[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?)"
    r"(?:=([1-9]\d{0,3}))?",
    re.ASCII,
)


class Rdma(NamedTuple):
    resource: str  # as the cluster's device plugin names it
    devices: int  # for each pod

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _REQUEST.fullmatch(text)
        if not match or match[1] == GPU_RESOURCE:
            raise BatonError(
                "--rdma: expected the cluster's name for its RDMA devices, as in rdma/ib, or "
                f"rdma/ib=4 for four in each pod; got {text!r}"
            )
        return cls(match[1], int(match[2] or 1))

    def add_to(self, container: Manifest) -> None:
        limits = container.setdefault("resources", {}).setdefault("limits", {})
        limits[self.resource] = str(self.devices)
        # A pod cannot raise its locked-memory limit, and only root keeps an added capability.
        container["securityContext"] = {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK"]}}
