"""Kubernetes objects as YAML."""

import re
import sys
from collections.abc import Iterable
from typing import Any

import yaml

Manifest = dict[str, Any]

# PyYAML would also leave `n` and `1e3` bare, which kubectl reads as a boolean and a number.
_BARE = re.compile(r"(?![yYnN]\Z)(--|[A-Za-z/])[A-Za-z0-9_./=:-]*")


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
