"""Names that Kubernetes takes for a Service, a label and a Dynamo component alike."""

import hashlib
import re

from baton.errors import BatonError
from baton.graph.spec.graph import Graph

OWN_NAMES = ("frontend", "etcd", "nats")

_LONGEST = 20  # Dynamo's operator allows 45 for the graph's name and a component's together


def label(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"baton-{name}" if name else f"baton-{digest(text)}"
    if len(name) > _LONGEST:
        suffix = f"-{digest(text)}"
        name = name[: _LONGEST - len(suffix)].rstrip("-") + suffix
    return name


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:6]


def check_distinct(graph: Graph) -> None:
    owners = {name: f"Baton's {name}" for name in OWN_NAMES}
    for group in graph.groups:
        if (name := label(group.name)) in owners:
            raise BatonError(
                f"{group.place}: {group.name}: in Kubernetes it would be named {name}, "
                f"like {owners[name]}; rename the group"
            )
        owners[name] = f"the group {group.name}"
