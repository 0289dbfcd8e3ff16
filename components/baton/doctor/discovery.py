"""Whether processes could find each other. It contacts only the servers that the graph names."""

import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from baton.doctor.findings import Finding, failure, failures, note, ok, warning
from baton.doctor.local_part import LocalPart
from baton.errors import BatonError
from baton.graph.spec.graph import Server
from baton.graph.supervisor.discovery_servers import find_program
from baton.runtime.etcd import ENDPOINTS_VARIABLE, Etcd
from baton.runtime.state import StateDir, user_folder

_TOPIC = "discovery"
_ANSWER_SECONDS = 2


def check_discovery(
    part: LocalPart | None, state_dir: Path | None, environ: Mapping[str, str]
) -> Iterator[Finding]:
    discovery = part and part.graph.discovery
    if part and discovery and discovery.etcd:
        environ = {**environ, **part.plan.context.environment(next(iter(part.nodes), None)).values}
        yield from _check_server(part, "etcd", discovery.etcd, lambda u: _ask_etcd(u, environ))
    elif environ.get(ENDPOINTS_VARIABLE, "").strip():
        text = f"the etcd of {ENDPOINTS_VARIABLE}, which is asked only if a graph names it"
        yield note(_TOPIC, text)
    else:
        yield from _check_files(state_dir)
    if part and discovery and discovery.nats:
        yield from _check_server(part, "nats", discovery.nats, _ask_nats)


def _check_files(given: Path | None) -> Iterator[Finding]:
    fix = "choose another state directory with --state-dir"
    try:
        chosen = StateDir.chosen(given)
        folder = chosen.path if chosen else user_folder()
        nearest = next(parent for parent in (folder, *folder.parents) if parent.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except BatonError as error:
        yield from failures(_TOPIC, error, fix)
    except OSError as error:
        yield failure(_TOPIC, f"cannot write under {folder}: {error.strerror}", fix)
    else:
        yield ok(_TOPIC, f"files under {folder}")


def _check_server(
    part: LocalPart, role: str, server: Server, ask: Callable[[str], str | None]
) -> Iterator[Finding]:
    if server.started and server.node in part.nodes:
        try:
            yield ok(_TOPIC, f"Baton will start {find_program(role)}")
        except BatonError as error:
            yield from failures(_TOPIC, error, "install it")
        return
    problems = {url: ask(url) for url in server.urls}
    fix = f"start it, let this machine through to it, or correct `discovery.{role}`"
    for url, problem in problems.items():
        if problem is None:
            yield ok(_TOPIC, f"{role} answers at {url}")
        elif server.started:
            yield note(_TOPIC, f"{role} does not answer at {url} until the node {server.node} runs")
        else:
            finding = failure if all(problems.values()) else warning
            yield finding(_TOPIC, problem, fix)


def _ask_etcd(url: str, environ: Mapping[str, str]) -> str | None:
    try:
        Etcd({**environ, ENDPOINTS_VARIABLE: url}).read("baton-doctor/")
    except BatonError as error:
        return str(error)
    return None


def _ask_nats(url: str) -> str | None:
    address = urlsplit(url)
    try:
        with socket.create_connection(
            (address.hostname, address.port or 0), _ANSWER_SECONDS
        ) as link:
            if address.scheme == "nats" and link.makefile("rb").read(4) != b"INFO":
                return f"what answers at {url} is not NATS"
    except OSError as error:
        return f"NATS at {url}: {error}"
    return None
