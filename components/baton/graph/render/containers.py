"""A Kubernetes container that runs one of a graph's processes."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from baton.errors import BatonError
from baton.gateways.settings import OPEN_ROLE
from baton.graph.plan.launch import Launch
from baton.graph.render.manifests import Manifest
from baton.graph.spec.graph import Secret
from baton.runtime.binding import HOST_VARIABLES

GPU_RESOURCE = "nvidia.com/gpu"

_PROBE_SECONDS = 5
_START_SECONDS = 7200  # a large model downloads, loads and compiles
_RDMA_REQUEST = re.compile(
    r"([a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?/[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?)"
    r"(?:=([1-9]\d{0,3}))?",
    re.ASCII,
)


def container(name: str, image: str, launch: Launch, ports: Mapping[str, int]) -> Manifest:
    return {
        "name": name,
        "image": image,
        "command": ["python3", "-m", launch.module],
        "args": [literal(word) for word in launch.argv],
        "env": _variables(launch),
        "ports": container_ports(ports),
    }


def container_ports(ports: Mapping[str, int]) -> list[Manifest]:
    return [{"name": name, "containerPort": port} for name, port in ports.items()]


def literal(text: str) -> str:
    """Kubernetes replaces `$(NAME)` in arguments and variables, and `$$` by `$`."""
    return text.replace("$", "$$")


def probes(*, started: Manifest, ready: Manifest, live: Manifest) -> Manifest:
    timing = {"periodSeconds": _PROBE_SECONDS, "timeoutSeconds": _PROBE_SECONDS - 1}
    return {
        "startupProbe": started | timing | {"failureThreshold": _START_SECONDS // _PROBE_SECONDS},
        "readinessProbe": ready | timing | {"failureThreshold": 3},
        "livenessProbe": live | timing | {"failureThreshold": 6},
    }


def http_get(port: str, path: str, tls: bool = False) -> Manifest:
    return {"httpGet": {"port": port, "path": path} | ({"scheme": "HTTPS"} if tls else {})}


def loopback_get(url: str) -> Manifest:
    """The kubelet's own requests come from outside the pod."""
    code = "import sys; from baton.runtime.fetch import fetch; "
    code += "sys.exit(fetch(sys.argv[1], 3)[0] != 200)"
    return {"exec": {"command": ["python3", "-c", code, url]}}


def _variables(launch: Launch) -> list[Manifest]:
    values: dict[str, Manifest] = {
        name: {"value": literal(value)} for name, value in launch.public_env.items()
    }
    values |= {name: _reference(secret) for name, secret in launch.secrets.items()}
    if launch.role not in ("gateway", OPEN_ROLE):
        own_address = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        values |= dict.fromkeys(HOST_VARIABLES, own_address)
    return [{"name": name, **value} for name, value in values.items()]


def _reference(secret: Secret) -> Manifest:
    key = {"name": secret.name, "key": secret.key, "optional": secret.optional}
    return {"valueFrom": {"secretKeyRef": key}}


class Rdma(NamedTuple):
    """The RDMA devices of a worker, and its right to lock the memory that they read."""

    resource: str  # as the cluster's device plugin names it
    devices: int  # for each pod

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _RDMA_REQUEST.fullmatch(text)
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
