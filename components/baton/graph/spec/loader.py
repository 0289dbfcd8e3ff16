"""Reads a graph file. Every error names its file and line."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from baton.errors import BatonError
from baton.graph.spec import schema as keys
from baton.graph.spec import topology
from baton.graph.spec.document import load, portable_text
from baton.graph.spec.graph import Graph, Group, Node, Secret
from baton.graph.spec.problems import Problems
from baton.settings.schema.yaml_file import Section, read_text

DEFAULT_HEARTBEAT_SECONDS = 5
MAX_GROUPS = 256
MAX_NODES = MAX_WORKERS = 1024
MAX_PROBLEMS = 100


class _FirstProblems(Problems):
    """Ends the reading after many mistakes, since each one costs a search for the nearest name."""

    class TooMany(Exception):
        """No `BatonError`, which would only be noted as one more."""

    def append(self, problem: str) -> None:
        if len(self) == MAX_PROBLEMS:
            raise self.TooMany
        super().append(problem)


def shipped_graphs() -> dict[str, Path]:
    """A wheel has them in baton/graph/shipped, and a checkout in graphs/."""
    here = Path(__file__).resolve().parents[1]
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[2] / "graphs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_graph(name: str) -> Path:
    path, shipped = Path(name), shipped_graphs()
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path's raises on a long name)
        return path
    if name not in shipped:
        raise BatonError(
            f"{name!r} is neither a file nor one of the shipped graphs ({', '.join(shipped)})"
        )
    return shipped[name]


def read_graph(
    path: Path, environ: Mapping[str, str] | None = None, sets: Sequence[str] = ()
) -> Graph:
    """`environ` fills in `${NAME}`, and `sets` are the values of `--set`."""
    return parse_graph(read_text(path), path, environ, sets)


def parse_graph(
    text: str, path: Path, environ: Mapping[str, str] | None = None, sets: Sequence[str] = ()
) -> Graph:
    """Like `read_graph`. `path` need not exist: it names the text, and its folder holds files."""
    problems = _FirstProblems()
    try:
        return _parse(text, path, os.environ if environ is None else environ, sets, problems)
    except _FirstProblems.TooMany:
        last = f"{path}: stopped after {MAX_PROBLEMS} mistakes"
        raise BatonError("\n".join(dict.fromkeys([*problems, last]))) from None


def _parse(
    text: str, path: Path, environ: Mapping[str, str], sets: Sequence[str], problems: Problems
) -> Graph:
    document, secrets = load(text, str(path), environ, sets, problems)
    for key, limit, what in (("workers", MAX_GROUPS, "groups"), ("nodes", MAX_NODES, "nodes")):
        if isinstance(document.get(key), Section) and len(document[key]) > limit:
            problems.add(document, key, f"a graph has at most {limit:,} {what}")
            problems.raise_any()
    top = keys.GRAPH.read_keys(document, problems)
    frontend, gateway, balance = _section(top, "frontend"), top.get("gateway"), top.get("balance")
    nodes = {name: _node(name, _section(top["nodes"], name)) for name in top.get("nodes", ())}
    frontend_nodes = topology.frontend_nodes(frontend, nodes, problems)
    discovery = _section(top, "discovery")
    graph = Graph(
        name=top.get("name", path.stem),
        path=path,
        model=top.get("model"),
        frontend_argv=keys.FRONTEND.argv(frontend, path.parent),
        groups=_groups(top, nodes, path.parent, problems),
        heartbeat_seconds=_heartbeat_seconds(top, problems),
        nodes=nodes,
        frontend_nodes=frontend_nodes,
        frontend_env=_public(frontend),
        frontend_secrets=_secret(frontend),
        discovery=topology.read_discovery(discovery, nodes, frontend_nodes[0], problems),
        gateway_argv=None if gateway is None else keys.GATEWAY.argv(gateway, path.parent),
        api_key=_section(top, "gateway").get("api-key"),
        balance_argv=None if balance is None else keys.BALANCE.argv(balance, path.parent),
        env=_public(top),
        secrets=secrets.inherited() | _secret(top),
        image=top.get("image"),
        text=portable_text(document, path.stem),
        secret_values=secrets.values,
        document=document,
    )
    problems.raise_any()
    if not any(group.replicas and group.role in ("decode", "aggregated") for group in graph.groups):
        problems.add(document, "workers", "no worker could answer; add a decode or aggregated one")
    if sum(group.replicas for group in graph.groups) > MAX_WORKERS:
        problems.add(document, "workers", f"a graph has at most {MAX_WORKERS:,} workers")
    if (etcd := graph.discovery.etcd) and etcd.started and graph.env.get("ETCD_ENDPOINTS"):
        problem = "Baton would start an etcd that no worker uses; give this one as `discovery.etcd`"
        problems.add(document["env"], "ETCD_ENDPOINTS", problem)
    problems.raise_any()
    return graph


def _node(name: str, node: Section) -> Node:
    return Node(
        name=name,
        place=node.place,
        address=node.get("address", name),
        gpus=node.get("gpus"),
        ssh=node.get("ssh"),
        ssh_options=node.get("ssh-options", ()),
        python=node.get("python"),
        workdir=node.get("workdir"),
        env=_public(node),
        secrets=_secret(node),
    )


def _groups(
    top: Section, nodes: Mapping[str, Node], folder: Path, problems: Problems
) -> tuple[Group, ...]:
    groups: list[Group] = []
    taken = 0
    for name in top.get("workers", ()):
        group = _section(top["workers"], name)
        span, known = group.get("nodes-per-worker", 1), len(problems)
        named = topology.named_nodes(group, nodes, problems)
        replicas = group.get("replicas", max(1, len(named) // span))
        placed = named or topology.default_nodes(nodes, group.get("gpus") == 0, taken)
        taken += 0 if named else replicas
        enough = len(set(named)) == len(named) >= span * max(replicas, 1)
        if span > 1 and len(problems) == known and (not enough or len(named) % span):
            problem = f"list {span} different nodes for each replica under the group's `nodes`"
            problems.add(group, "nodes-per-worker", problem)
        groups.append(
            Group(
                name=name,
                place=group.place,
                role=group.get("role", ""),
                replicas=replicas,
                argv=keys.ARGS.argv(_section(group, "args"), folder),
                env=_public(group),
                restart=group.get("restart", "on-failure"),
                nodes=placed,
                gpus=group.get("gpus"),
                nodes_per_worker=span,
                image=group.get("image"),
                secrets=_secret(group),
            )
        )
    return tuple(groups)


def _heartbeat_seconds(top: Section, problems: Problems) -> float:
    seconds: float = top.get("heartbeat-seconds", DEFAULT_HEARTBEAT_SECONDS)
    if 0 < seconds < 1:
        problem = f"expected 1 to 3600, or 0 for no limit, got {seconds:g}"
        problems.add(top, "heartbeat-seconds", problem)
    return seconds


def _public(owner: Section) -> dict[str, str]:
    env = owner.get("env", {})
    return {name: value or "" for name, value in env.items() if not isinstance(value, Secret)}


def _secret(owner: Section) -> dict[str, Secret]:
    env = owner.get("env", {})
    return {name: value for name, value in env.items() if isinstance(value, Secret)}


def _section(parent: Section, key: str) -> Section:
    value: Section | None = parent.get(key)
    return Section(parent.place) if value is None else value
