"""The parts of a graph that only a full restart can change."""

from collections.abc import Iterator, Mapping, Sequence
from os.path import realpath

from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.spec.graph import Secret
from baton.settings.media import BODY_LIMIT_VARIABLE

# The gateway on the frontend's port, or every other process, shares these.
_FRONTEND_SETTINGS = (
    *("host", "port", "drain_seconds", "log_json"),
    *("namespace", "discovery_backend", "request_plane", "response_plane", "event_plane"),
)


def keys_that_need_a_restart(running: LaunchPlan, wanted: LaunchPlan) -> list[str]:
    before, after = dict(_fixed(running)), dict(_fixed(wanted))
    return [key for key in before | after if before.get(key) != after.get(key)]


def _fixed(plan: LaunchPlan) -> Iterator[tuple[str, object]]:
    graph = plan.graph
    for name, node in graph.nodes.items():
        for key in ("address", "gpus", "python", "workdir"):
            yield f"nodes.{name}.{key}", getattr(node, key)
        yield from _variables(f"nodes.{name}.env", node.env, node.secrets)
    yield from _variables("env", graph.env, graph.secrets)
    yield "discovery", graph.discovery
    yield "gateway", (graph.has_open_gateways, _flags(graph.gateway_argv))
    yield "gateway.api-key", graph.api_key and (graph.api_key.value or None)
    yield "frontend.replicas", len(graph.frontend_nodes)
    yield "frontend.nodes", set(graph.frontend_nodes)
    for name in _FRONTEND_SETTINGS:
        yield f"frontend.{name.replace('_', '-')}", getattr(plan.frontend, name)
    yield f"frontend.env.{BODY_LIMIT_VARIABLE}", graph.frontend_env.get(BODY_LIMIT_VARIABLE)


def _flags(argv: Sequence[str] | None) -> list[tuple[str, str]] | None:
    """A file beside the graph has a path that depends on how the command named the graph."""
    if argv is None:
        return None
    pairs = (word.partition("=")[::2] for word in argv)
    return sorted((flag, realpath(value) if value[:1] == "/" else value) for flag, value in pairs)


def _variables(
    key: str, public: Mapping[str, str], secrets: Mapping[str, Secret]
) -> Iterator[tuple[str, object]]:
    yield from ((f"{key}.{name}", value) for name, value in public.items())
    yield from ((f"{key}.{name}", secret.value or None) for name, secret in secrets.items())
