"""Which of a graph's secrets a node needs, and which variables must be kept from it."""

from collections.abc import Iterable, Iterator

from baton.gateways.settings import API_KEY_VARIABLE
from baton.graph.plan.context import PlanContext
from baton.graph.spec.graph import Graph, Group, Node, Secret
from baton.runtime.control import TOKEN_VARIABLE

# No node can join the others without these, even if only one `env` mentions them.
_OF_EVERY_NODE = ("ETCD_AUTH_", "NATS_AUTH_", TOKEN_VARIABLE)


def needed_secrets(context: PlanContext, node: str) -> Iterator[Secret]:
    """Those of every process that it may start, also after `baton scale`."""
    graph, own = context.graph, context.environment(node)
    yield from own.secrets.values()
    if node in graph.frontend_nodes:
        yield from own.overridden_by(graph.frontend_env, graph.frontend_secrets).secrets.values()
        if graph.api_key:
            yield graph.api_key
    for group in graph.groups:
        spans = {group.nodes_of(n) for n in range(len(group.nodes))}
        # A worker's first node starts its ranks on the others, and hands them their variables.
        for name in sorted({name for span in spans if span[0] == node for name in span}):
            environment = context.environment(name).overridden_by(group.env, group.secrets)
            yield from environment.secrets.values()


def private_variables(graph: Graph, needed: Iterable[Secret]) -> set[str]:
    """The variables that hold the gateway's key, or a secret of the graph that is not needed."""
    owners: list[Node | Group] = [*graph.nodes.values(), *graph.groups]
    secrets = [
        *graph.secrets.values(),
        *graph.frontend_secrets.values(),
        *([graph.api_key] if graph.api_key else []),
        *(secret for owner in owners for secret in owner.secrets.values()),
    ]
    names = ({API_KEY_VARIABLE} | _sources(secrets)) - _sources(needed)
    return {name for name in names if not name.startswith(_OF_EVERY_NODE)}


def _sources(secrets: Iterable[Secret]) -> set[str]:
    return {name for secret in secrets for name in secret.sources}
