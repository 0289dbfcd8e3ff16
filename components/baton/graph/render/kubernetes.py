"""Plain manifests, for a cluster without Dynamo's operator."""

import re
from dataclasses import replace

from baton.errors import BatonError
from baton.graph.render.containers import Rdma, container_ports, http_get, probes
from baton.graph.render.manifests import Manifest, label, labels, manifest, to_yaml
from baton.graph.render.pod_launches import pod_launches
from baton.graph.render.pods import SHARED_MEMORY, Pod, Pods, add_volume
from baton.graph.render.rendering import Rendering
from baton.graph.spec.graph import Graph, Server

_ETCD_IMAGE = "registry.k8s.io/etcd:3.5.21-0"
_NATS_IMAGE = "nats:2.11"
_ETCD_PORT, _NATS_PORT, _NATS_MONITOR_PORT = 2379, 4222, 8222
_LOOPBACK = re.compile(r"(\w+://)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?/?")


def render(graph: Graph, rdma: Rdma | None = None) -> Rendering:
    if spanning := [group for group in graph.groups if group.nodes_per_worker > 1]:
        group = spanning[0]
        raise BatonError(
            f"{graph.place('workers', group.name, 'nodes-per-worker')}: {group.name}: nothing in "
            "a plain cluster starts one worker across pods; use `--to dynamo` or `--to slurm`"
        )
    name, etcd, nats = label(graph.name), graph.discovery.etcd, graph.discovery.nats
    etcd_urls = _given(etcd) or graph.env.get("ETCD_ENDPOINTS")
    env = {"ETCD_ENDPOINTS": etcd_urls or f"http://{name}-etcd:{_ETCD_PORT}"}
    if url := next(filter(_LOOPBACK.fullmatch, env["ETCD_ENDPOINTS"].split(",")), None):
        raise BatonError(
            f"{graph.place('discovery', 'etcd')}: no pod could reach the etcd at {url}; give its "
            "address in the cluster, or leave out `discovery.etcd` and ETCD_ENDPOINTS"
        )
    servers = [] if etcd_urls else [_etcd(env["ETCD_ENDPOINTS"])]
    own_or_given = Server(tuple(env["ETCD_ENDPOINTS"].split(",")), started=not etcd_urls)
    graph = replace(graph, discovery=replace(graph.discovery, etcd=own_or_given))
    if nats:
        env["NATS_SERVER"] = _given(nats) or f"nats://{name}-nats:{_NATS_PORT}"
        if url := next(filter(_LOOPBACK.fullmatch, env["NATS_SERVER"].split(",")), None):
            raise BatonError(
                f"{graph.place('discovery', 'nats')}: no pod could reach the NATS at {url}; give "
                "its address in the cluster, or write `nats: {}` for one of the graph's own"
            )
        servers += [_nats()] if nats.started else []
    pods = Pods(graph, pod_launches(graph, env), rdma)
    for pod in pods.workers:
        volume = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": SHARED_MEMORY}}
        mount = {"name": "shm", "mountPath": "/dev/shm"}
        add_volume(pod.spec, pod.spec["containers"][0], volume, mount)
    manifests = [*pods.files.config_maps(), _network_policy(name)]
    for pod in servers:
        manifests += [_service(name, pod, "client"), _deployment(name, pod, "Recreate")]
    manifests.append(_service(name, pods.frontend, "http"))
    manifests += [_deployment(name, pod, "RollingUpdate") for pod in (pods.frontend, *pods.workers)]
    return Rendering(to_yaml(manifests), list(pods.notes()))


def _given(server: Server | None) -> str | None:
    return ",".join(server.urls) if server and not server.started else None


def _etcd(url: str) -> Pod:
    """It only lists live processes, so it needs no persistent volume."""
    args = [
        "--data-dir=/data/etcd",
        f"--listen-client-urls=http://0.0.0.0:{_ETCD_PORT}",
        f"--advertise-client-urls={url}",
        "--auto-compaction-retention=1h",
    ]
    main = {"name": "etcd", "image": _ETCD_IMAGE, "command": ["etcd"], "args": args}
    return _server(main, {"client": _ETCD_PORT}, http_get("client", "/health"))


def _nats() -> Pod:
    args = [f"--port={_NATS_PORT}", f"--http_port={_NATS_MONITOR_PORT}", "--jetstream"]
    main = {"name": "nats", "image": _NATS_IMAGE, "args": [*args, "--store_dir=/data"]}
    ports = {"client": _NATS_PORT, "monitor": _NATS_MONITOR_PORT}
    return _server(main, ports, http_get("monitor", "/healthz"))


def _server(main: Manifest, ports: dict[str, int], healthy: Manifest) -> Pod:
    main["ports"] = container_ports(ports)
    main |= probes(started=healthy, ready=healthy, live=healthy)
    spec = {"enableServiceLinks": False, "containers": [main]}
    add_volume(spec, main, {"name": "data", "emptyDir": {}}, {"name": "data", "mountPath": "/data"})
    return Pod(main["name"], 1, spec)


def _deployment(graph: str, pod: Pod, strategy: str) -> Manifest:
    own = labels(graph, pod.name)
    spec = {
        "replicas": pod.replicas,
        "selector": {"matchLabels": own},
        "strategy": {"type": strategy},
        "template": {
            "metadata": {"labels": own},
            "spec": {"automountServiceAccountToken": False} | pod.spec,
        },
    }
    return manifest("apps/v1", "Deployment", f"{graph}-{pod.name}", graph, spec=spec)


def _service(graph: str, pod: Pod, port: str) -> Manifest:
    ports = [{"name": port, "port": _port_numbers(pod)[port], "targetPort": port}]
    spec = {"selector": labels(graph, pod.name), "ports": ports}
    return manifest("v1", "Service", f"{graph}-{pod.name}", graph, spec=spec)


def _port_numbers(pod: Pod) -> dict[str, int]:
    ports = (port for container in pod.spec["containers"] for port in container["ports"])
    return {port["name"]: port["containerPort"] for port in ports}


def _network_policy(graph: str) -> Manifest:
    """etcd, NIXL and Dynamo's own ports ask for no credentials. Clients and Prometheus get in."""
    own = {"matchLabels": labels(graph)}
    rules = [{"from": [{"podSelector": own}]}, {"ports": [{"port": "http"}, {"port": "system"}]}]
    spec = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": rules}
    return manifest("networking.k8s.io/v1", "NetworkPolicy", graph, graph, spec=spec)
