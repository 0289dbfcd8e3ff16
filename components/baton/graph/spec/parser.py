"""Turns the text of a graph into a `Graph`, and checks what concerns several keys at once."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from baton.graph.spec import topology
from baton.graph.spec.document import load, portable_text
from baton.graph.spec.fields import Environment
from baton.graph.spec.graph import Graph, Group, Node, Secret
from baton.graph.spec.problems import Problems
from baton.graph.spec.schema import GraphKeys, NodeKeys
from baton.settings.schema.yaml_file import Section
from baton.settings.worker import DECODING_ROLES

MAX_GROUPS = 256
MAX_NODES = MAX_WORKERS = 1024


def parse(
    text: str, path: Path, environ: Mapping[str, str], sets: Sequence[str], problems: Problems
) -> Graph:
    document, secrets = load(text, str(path), environ, sets, problems)
    for key, limit, what in (("workers", MAX_GROUPS, "groups"), ("nodes", MAX_NODES, "nodes")):
        if isinstance(document.get(key), Section) and len(document[key]) > limit:
            problems.add(document, key, f"a graph has at most {limit:,} {what}")
            problems.raise_any()
    top, folder = GraphKeys.read(document, problems), path.parent
    nodes = {name: _node(name, node) for name, node in top.nodes.items()}
    frontend_nodes = topology.frontend_nodes(top.frontend, nodes, problems)
    groups = _groups(top, nodes, folder, problems)
    if 0 < top.heartbeat_seconds < 1:
        problem = f"expected 1 to 3600, or 0 for no limit, got {top.heartbeat_seconds:g}"
        problems.add(document, "heartbeat-seconds", problem)
    api_key = top.gateway.api_key if top.gateway else None
    graph = Graph(
        name=top.name or path.stem,
        path=path,
        model=top.model,
        frontend_argv=top.frontend.argv(folder),
        groups=groups,
        heartbeat_seconds=top.heartbeat_seconds,
        start_seconds=top.start_seconds,
        nodes=nodes,
        frontend_nodes=frontend_nodes,
        frontend_env=_public(top.frontend.env),
        frontend_secrets=_secret(top.frontend.env),
        discovery=topology.read_discovery(top.discovery, nodes, frontend_nodes[0], problems),
        has_open_gateways=not top.gateway_is_off,
        gateway_argv=top.gateway.argv(folder) if top.gateway else None,
        api_key=api_key,
        balance_argv=top.balance.argv(folder) if top.balance else None,
        env=_public(top.env),
        secrets=secrets.inherited(api_key) | _secret(top.env),
        image=top.image,
        text=portable_text(document, path.stem),
        secret_values=secrets.values,
        document=document,
    )
    problems.raise_any()
    if not any(group.replicas and group.role in DECODING_ROLES for group in groups):
        problems.add(document, "workers", "no worker could answer; add a decode or aggregated one")
    if sum(group.replicas for group in groups) > MAX_WORKERS:
        problems.add(document, "workers", f"a graph has at most {MAX_WORKERS:,} workers")
    if (etcd := graph.discovery.etcd) and etcd.started and graph.env.get("ETCD_ENDPOINTS"):
        problem = "Baton would start an etcd that no worker uses; give this one as `discovery.etcd`"
        problems.add(document["env"], "ETCD_ENDPOINTS", problem)
    problems.raise_any()
    return graph


def _node(name: str, node: NodeKeys) -> Node:
    return Node(
        name=name,
        place=node.section.place,
        address=node.address or name,
        gpus=node.gpus,
        ssh=node.ssh,
        ssh_options=node.ssh_options or (),
        python=node.python,
        workdir=node.workdir,
        env=_public(node.env),
        secrets=_secret(node.env),
    )


def _groups(
    top: GraphKeys, nodes: Mapping[str, Node], folder: Path, problems: Problems
) -> tuple[Group, ...]:
    groups: list[Group] = []
    placed_by_default = 0
    for name, group in top.workers.items():
        span, known = group.nodes_per_worker, len(problems)
        named = topology.named_nodes(group, nodes, problems)
        replicas = max(1, len(named) // span) if group.replicas is None else group.replicas
        placed = named
        if not named:
            placed = topology.default_nodes(nodes, group.gpus == 0, placed_by_default)
            placed_by_default += replicas
        enough = len(set(named)) == len(named) >= span * max(replicas, 1)
        if span > 1 and len(problems) == known and (not enough or len(named) % span):
            problem = f"list {span} different nodes for each replica under the group's `nodes`"
            problems.add(group.section, "nodes-per-worker", problem)
        groups.append(
            Group(
                name=name,
                place=group.section.place,
                role=group.role or "",
                replicas=replicas,
                argv=group.args.argv(folder),
                env=_public(group.env),
                restart=group.restart,
                nodes=placed,
                gpus=group.gpus,
                nodes_per_worker=span,
                image=group.image,
                secrets=_secret(group.env),
                model=group.model,
            )
        )
    return tuple(groups)


def _public(env: Environment) -> dict[str, str]:
    return {name: value for name, value in env.items() if not isinstance(value, Secret)}


def _secret(env: Environment) -> dict[str, Secret]:
    return {name: value for name, value in env.items() if isinstance(value, Secret)}
