"""The pods of a graph, which plain manifests and Dynamo's operator both take."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata

from baton.frontend.settings import FrontendSettings
from baton.gateways.settings import API_KEY_VARIABLE, OPEN_ROLE, GatewaySettings
from baton.graph.plan.launch import Launch
from baton.graph.render import pre_stop
from baton.graph.render.containers import (
    GPU_RESOURCE,
    Rdma,
    container,
    http_get,
    loopback_get,
    probes,
)
from baton.graph.render.files import Files
from baton.graph.render.manifests import Manifest, check_distinct, label
from baton.graph.render.pod_launches import PodLaunches, unsupported_notes, without_flags
from baton.graph.spec.graph import Graph, Group
from baton.runtime.addresses import http_url, model_ready_path
from baton.settings.schema.flags import parse
from baton.settings.worker import WorkerSettings

SHARED_MEMORY = "8Gi"  # NCCL, MPI and UCX need more than a container's 64 MiB

_EXIT_SECONDS = 10  # beyond the drain
_ENDPOINT_REMOVAL_SECONDS = 5  # a Service sends connections to an ending pod for a moment longer
_TLS_FOLDER = "/etc/baton-tls"
# NVIDIA's image exports its library paths in a file that only a shell reads. launch/Dockerfile
# needs neither of these, but an image that a graph names may have been built in another way.
_THROUGH_BASH = ["bash", "-c", 'exec "$@"', "bash"]
_BASH_ENV = {"BASH_ENV": "/etc/bash.bashrc"}


@dataclass(frozen=True)
class Pod:
    name: str
    replicas: int
    spec: Manifest
    group: Group | None = None  # the frontend's has none


class Pods:
    def __init__(self, graph: Graph, launches: PodLaunches, rdma: Rdma | None = None) -> None:
        check_distinct(graph)
        self._graph = graph
        self._launches = launches
        self._rdma = rdma
        self.name = label(graph.name)
        self.files = Files(self.name)
        self.frontend = self._frontend()
        self.workers = [self._worker(group, launches.workers[group.name]) for group in graph.groups]

    def notes(self) -> Iterator[str]:
        yield from unsupported_notes(self._graph)
        for word in dict.fromkeys(self.files.not_included):
            yield f"The file of {word} is not carried along: put it into the image, or mount it."
        if self._graph.image is None:
            yield (
                f"The graph names no image, so this uses {self._image()}. Build it from "
                "launch/Dockerfile, or name yours with `--set image=NAME`."
            )
        launches = self._launches
        if any(map(self._names_trtllm_image, self._graph.groups)):
            yield (
                "Workers with a GPU stop if TensorRT-LLM does not import. For an image without "
                "it, give them `engine: builtin`."
            )
        prefill = [launch for launch in launches.workers.values() if launch.role == "prefill"]
        if not self._rdma and any(launch.gpus for launch in prefill):
            yield "The KV cache moves between pods by TCP. For RDMA, add `--rdma RESOURCE`."
        everything = filter(None, [launches.frontend, *launches.workers.values(), launches.gateway])
        secrets = [secret for launch in everything for secret in launch.secrets.values()]
        needed = [secret for secret in secrets if not secret.optional]
        for name, key in dict.fromkeys((secret.name, secret.key) for secret in needed):
            yield f"The pods need the key {key} of the Secret {name}."
        secret = launches.gateway.secrets.get(API_KEY_VARIABLE) if launches.gateway else None
        if secret and secret.optional:
            yield f"The gateway is open to all unless the Secret {secret.name} has {secret.key}."
        if launches.gateway and _has_tls(launches.gateway):
            yield f"The gateway needs its certificate in the TLS Secret {self.name}-tls."

    def _image(self, group: Group | None = None) -> str:
        on_cpu = not any(launch.gpus for launch in self._launches.workers.values())
        own = f"baton:{_version()}{'-cpu' if on_cpu else ''}"
        return (group and group.image) or self._graph.image or own

    def _names_trtllm_image(self, group: Group) -> bool:
        launch = self._launches.workers[group.name]
        return launch.expects_trtllm and bool(group.image or self._graph.image)

    def _worker(self, group: Group, launch: Launch) -> Pod:
        launch = replace(launch, argv=self.files.with_mounted_paths(WorkerSettings, launch.argv))
        needs_shell, spans = self._names_trtllm_image(group), group.nodes_per_worker > 1
        if needs_shell and spans:
            # The operator starts each rank by bash, but over ssh with only the pod's own `env`.
            launch = replace(launch, env=_BASH_ENV | launch.env)
        assert launch.port
        ports = {"system": int(launch.env["DYN_SYSTEM_PORT"]), "control": launch.port}
        ready, live = http_get("control", "/ready"), http_get("control", "/live")
        main = container("main", self._image(group), launch, ports)
        main |= probes(started=ready, ready=ready, live=live)
        if spans:
            main["lifecycle"] = _pre_stop("python3", "-m", pre_stop.__name__)
        elif needs_shell:
            main["command"] = _THROUGH_BASH + main["command"]
        if launch.gpus:
            gpus = launch.gpus // group.nodes_per_worker
            main["resources"] = {"limits": {GPU_RESOURCE: str(gpus)}}
        if mebibytes := math.ceil(launch.host_cache_gb * 1024 / group.nodes_per_worker):
            # The scheduler would otherwise put more caches on a node than it has memory for.
            main.setdefault("resources", {})["requests"] = {"memory": f"{mebibytes}Mi"}
        if self._rdma:
            self._rdma.add_to(main)
        spec = _spec([main], launch.drain_seconds)
        if self.files.are_read_by(launch.argv):
            add_volume(spec, main, self.files.volume, self.files.mount)
        return Pod(label(group.name), group.replicas, spec, group)

    def _frontend(self) -> Pod:
        """A gateway shares the pod, so that the frontend behind it can stay on loopback."""
        launch, gateway = self._launches.frontend, self._launches.gateway
        launch = replace(launch, argv=self.files.with_mounted_paths(FrontendSettings, launch.argv))
        assert launch.host and launch.port
        if gateway:
            main = container("main", self._image(), launch, {"frontend": launch.port})
            live = ready = loopback_get(f"{http_url(launch.host, launch.port)}/live")
        else:
            main = container("main", self._image(), launch, {"http": launch.port})
            live, ready = http_get("http", "/live"), http_get("http", self._ready_path())
        main |= probes(started=live, ready=ready, live=live)
        drain_seconds = max(launch.drain_seconds, gateway.drain_seconds if gateway else 0)
        spec = _spec([main], _ENDPOINT_REMOVAL_SECONDS + drain_seconds)
        if gateway:
            self._add_gateway(spec, gateway)
        for pod_container in spec["containers"]:
            pod_container["lifecycle"] = _pre_stop("sleep", str(_ENDPOINT_REMOVAL_SECONDS))
        return Pod("frontend", len(self._graph.frontend_nodes), spec)

    def _ready_path(self) -> str:
        """With several models, one that cannot serve must not take the others along."""
        workers = [launch.worker for launch in self._launches.workers.values() if launch.worker]
        offered = [worker for worker in workers if worker.settings.endpoint_types != "none"]
        models = {worker.served_model_name for worker in offered}
        return model_ready_path(models.pop()) if len(models) == 1 else "/health"

    def _add_gateway(self, spec: Manifest, launch: Launch) -> None:
        if tls := _has_tls(launch):
            argv = without_flags(GatewaySettings, launch.argv, "tls_cert_path", "tls_key_path")
            paths = (
                f"--tls-cert-path={_TLS_FOLDER}/tls.crt",
                f"--tls-key-path={_TLS_FOLDER}/tls.key",
            )
            launch = replace(launch, argv=argv + paths)
        assert launch.port
        # An open gateway passes /live and /health on, so they tell nothing of the gateway itself.
        is_open = launch.role == OPEN_ROLE
        live = http_get("http", "/v2/health/live" if is_open else "/live", tls)
        ready = http_get("http", self._ready_path() if is_open else "/health", tls)
        gateway = container("gateway", self._image(), launch, {"http": launch.port})
        gateway |= probes(started=live, ready=ready, live=live)
        spec["containers"].append(gateway)
        if tls:
            volume = {"name": "tls", "secret": {"secretName": f"{self.name}-tls"}}
            mount = {"name": "tls", "mountPath": _TLS_FOLDER, "readOnly": True}
            add_volume(spec, gateway, volume, mount)


def add_volume(spec: Manifest, user: Manifest, volume: Manifest, mount: Manifest) -> None:
    spec.setdefault("volumes", []).append(volume)
    user.setdefault("volumeMounts", []).append(mount)


def _spec(containers: list[Manifest], drain_seconds: float) -> Manifest:
    return {
        # A Service named `baton-...` or `etcd-...` would set variables that read as settings.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(drain_seconds) + _EXIT_SECONDS,
        "containers": containers,
    }


def _pre_stop(*command: str) -> Manifest:
    return {"preStop": {"exec": {"command": list(command)}}}


def _has_tls(gateway: Launch) -> bool:
    return parse(GatewaySettings, gateway.argv, {}).tls_cert_path is not None


def _version() -> str:
    try:
        return metadata.version("baton-llm")
    except metadata.PackageNotFoundError:  # run from a checkout, by PYTHONPATH
        return "dev"
