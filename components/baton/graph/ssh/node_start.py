"""What the launcher gives one node: the graph, and no secret but those that the node needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from baton.graph.plan.context import PlanContext
from baton.graph.plan.secret_scope import needed_secrets, private_variables
from baton.graph.spec.graph import Node
from baton.graph.ssh.messages import StartRequest, forwarded_variables
from baton.runtime.state import STATE_DIR_VARIABLE


@dataclass(frozen=True)
class NodeStart:
    node: Node
    request: StartRequest = field(repr=False)
    # Of its `ssh`, which may pass them on, or of the node itself if that starts directly.
    environ: dict[str, str] = field(repr=False)


def node_start(
    context: PlanContext, node: Node, shared: Mapping[str, str], silence_seconds: float
) -> NodeStart:
    """`shared` are variables for every node, beside those of the launcher's environment."""
    graph, needed = context.graph, list(needed_secrets(context, node.name))
    private = {STATE_DIR_VARIABLE, *private_variables(graph, needed)}
    environ = {name: value for name, value in context.environ.items() if name not in private}
    secrets = {secret.variable: secret.value for secret in needed if secret.value}
    request = StartRequest(
        node=node.name,
        graph_text=graph.text,
        graph_path=str(graph.path.absolute()),
        variables=forwarded_variables(environ) | secrets | dict(shared),
        withheld=sorted(graph.secret_values.keys() - {secret.variable for secret in needed}),
        workdir=node.workdir,
        launcher_dir=str(Path.cwd()),
        silence_seconds=silence_seconds,
    )
    return NodeStart(node, request, environ)
