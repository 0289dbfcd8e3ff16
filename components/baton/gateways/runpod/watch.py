"""Finds out when a graph will never serve again."""

import asyncio
import contextlib

from baton.gateways.frontend_client import Frontends
from baton.gateways.refusal import RefusalError
from baton.graph.control.process_table import processes
from baton.graph.supervisor.running_graph import RunningGraph

_POLL_SECONDS = 0.5


async def cause_of_death(graph: RunningGraph) -> str:
    """`baton up` outlives its workers, so its own end is not the only sign."""
    exited = asyncio.ensure_future(graph.process.cause())
    try:
        async with Frontends([graph.url]) as frontends:
            while not (await asyncio.wait([exited], timeout=_POLL_SECONDS))[0]:
                members = await asyncio.to_thread(processes, graph.state_dir)
                workers = [member for member in members if member.is_worker]
                lost = [each.name for each in workers if each.state in ("failed", "stopped")]
                if lost and not any(each.state in ("starting", "restarting") for each in workers):
                    with contextlib.suppress(RefusalError):
                        if not await frontends.models():
                            return f"the graph cannot serve without {', '.join(lost)}"
        return f"the graph has ended: baton up {exited.result()}"
    finally:
        exited.cancel()
