"""All the checks, in order."""

import asyncio
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from baton.doctor.child import ChildError, started
from baton.doctor.collectives import TOPIC as RANKS
from baton.doctor.collectives import check_collectives
from baton.doctor.devices import check_engines, check_gpus
from baton.doctor.discovery import check_discovery
from baton.doctor.findings import Finding, failure, failures, note, ok
from baton.doctor.libraries import Libraries
from baton.doctor.local_part import LocalPart
from baton.doctor.memlock import check_memlock
from baton.doctor.ports import check_default_port, check_ports
from baton.doctor.transfer import check_transfer
from baton.doctor.versions import check_imports, check_versions, requirements
from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware, find_hardware
from baton.graph.plan.launch_plan import make_plan
from baton.settings.engine_choice import probe
from baton.settings.schema.values import to_path


def check_machine(
    part: LocalPart | None, state_dir: Path | None, environ: Mapping[str, str]
) -> Iterator[Finding]:
    yield from check_versions(requirements())
    libraries = asyncio.run(_load_libraries(environ))
    yield from check_imports(libraries)
    hardware = find_hardware(environ)
    yield check_gpus(hardware.gpus, libraries, part.gpu_user() if part else None)
    yield from check_engines(libraries, probe(environ))
    if part:
        yield from check_graph(part, hardware, environ)
        yield from check_ports(part)
    else:
        yield check_default_port()
    yield from check_discovery(part, state_dir, environ)
    yield check_memlock()
    if libraries.problems.keys() & {"torch", "nixl"}:
        yield note("transfer", "not tried, since it needs torch and nixl")
    else:
        gpus = _gpus_to_try(part, hardware, len(libraries.gpus))
        yield asyncio.run(check_transfer(gpus, part.worker_environ(environ) if part else environ))
    yield check_ranks(part, hardware, libraries, environ)


def check_ranks(
    part: LocalPart | None, hardware: Hardware, libraries: Libraries, environ: Mapping[str, str]
) -> Finding:
    gpus = _gpus_to_try(part, hardware, len(libraries.gpus))
    if len(gpus) < 2:
        return note(RANKS, "collectives were not tried, since they need two or more GPUs in use")
    if libraries.problems.keys() & {"torch", "triton"}:
        return note(RANKS, "collectives were not tried, since they need torch and triton")
    env = part.worker_environ(environ) if part else environ
    finding = asyncio.run(check_collectives(len(gpus), gpus, env))
    is_needed = part is not None and any(
        (launch.gpus or 0) > 1 and launch.worker and launch.worker.engine == "builtin"
        for launch in part.launches
    )
    return finding if is_needed or finding.status == "ok" else replace(finding, status="warning")


def check_graph(
    part: LocalPart, hardware: Hardware, environ: Mapping[str, str]
) -> Iterator[Finding]:
    """What `baton up` would refuse here: too few GPUs, a missing engine, secret or file."""
    graph = part.graph
    for node in part.nodes:
        subject = f"the node {node} of {graph.name}" if node else graph.name
        try:
            plan = make_plan(graph, hardware, environ, node=node)
        except BatonError as error:
            yield from failures("graph", error, "correct that line of the graph")
            continue
        models = {launch.worker.settings.model for launch in plan.local_launches if launch.worker}
        missing = sorted(filter(_is_missing_folder, models))
        for model in missing:
            fix = "copy the model there, or correct `model`"
            yield failure("graph", f"the model folder {model} does not exist", fix)
        if not missing:
            yield ok("graph", f"{subject} can start here")
    if others := [name for name in graph.nodes if name not in part.nodes]:
        yield note("graph", f"run `baton doctor` on the other nodes too: {', '.join(others)}")


def _is_missing_folder(model: str) -> bool:
    return model.startswith(("/", ".", "~")) and not os.path.isdir(to_path(model))  # noqa: PTH112


async def _load_libraries(environ: Mapping[str, str]) -> Libraries:
    try:
        async with started("libraries", [], environ) as child:
            return await child.receive(Libraries)
    except ChildError as error:  # after a crash, either library may be at fault
        return Libraries(dict.fromkeys(("torch", "nixl"), f"loading them together: {error}"))


def _gpus_to_try(part: LocalPart | None, hardware: Hardware, usable: int) -> list[str]:
    workers = [launch for launch in part.launches if launch.worker] if part else []
    if workers and all(launch.gpus == 0 for launch in workers):
        return []
    return list(hardware.gpus or map(str, range(usable)))[:usable]
