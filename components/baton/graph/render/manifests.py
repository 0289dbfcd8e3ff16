"""Kubernetes objects: their names, their labels and their YAML."""

import hashlib
import re
import sys
from collections.abc import Iterable
from typing import Any

import yaml

from baton.errors import BatonError
from baton.graph.spec.graph import Graph

Manifest = dict[str, Any]

# PyYAML would also leave `n` and `1e3` bare, which kubectl reads as a boolean and a number.
_BARE = re.compile(r"(?![yYnN]\Z)(--|[A-Za-z/])[A-Za-z0-9_./=:-]*")
_RESERVED_NAMES = ("frontend", "etcd", "nats")
# Dynamo's operator allows 45 characters for the graph's name and a component's together.
_MAX_NAME_LENGTH = 20


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = None if _BARE.fullmatch(text) else "|" if text.endswith("\n") else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def manifest(api_version: str, kind: str, name: str, graph: str, **body: object) -> Manifest:
    metadata = {"name": name, "labels": labels(graph)}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def labels(graph: str, component: str | None = None) -> dict[str, str]:
    named = {"name": "baton", "instance": graph, "component": component}
    return {f"app.kubernetes.io/{key}": value for key, value in named.items() if value}


def to_yaml(manifests: Iterable[Manifest]) -> str:
    text = yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=sys.maxsize)
    return f"# Written by `baton render`. Apply it with `kubectl apply -f`.\n{text}"


def label(text: str) -> str:
    """A name that is valid for a Service, a label and a Dynamo component alike."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"baton-{name}" if name else f"baton-{digest(text)}"
    if len(name) > _MAX_NAME_LENGTH:
        suffix = f"-{digest(text)}"
        name = name[: _MAX_NAME_LENGTH - len(suffix)].rstrip("-") + suffix
    return name


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:6]


def check_distinct(graph: Graph) -> None:
    owners = {name: f"Baton's {name}" for name in _RESERVED_NAMES}
    for group in graph.groups:
        if (name := label(group.name)) in owners:
            raise BatonError(
                f"{group.place}: {group.name}: in Kubernetes it would be named {name}, "
                f"like {owners[name]}; rename the group"
            )
        owners[name] = f"the group {group.name}"
