"""`python -m baton.balance`."""

import asyncio
import functools
import logging
import os
import sys

from baton.balance.balancer import Balancer
from baton.balance.settings import BalanceSettings
from baton.errors import BatonError
from baton.graph.control.client import change_role
from baton.graph.control.process_table import processes
from baton.runtime.lifecycle import exit_status
from baton.runtime.logs import configure_logging
from baton.runtime.members import Membership
from baton.runtime.state import StateDir
from baton.settings.schema.flags import parse

logger = logging.getLogger(__name__)


def main() -> int:
    return exit_status(_run)


def _run() -> None:
    settings = parse(BalanceSettings, sys.argv[1:], os.environ, prog="python -m baton.balance")
    configure_logging(settings.log_json)
    asyncio.run(_balance(settings, StateDir.of_process(settings.state_dir)))


async def _balance(settings: BalanceSettings, state_dir: StateDir) -> None:
    """A signal ends it at once: it holds nothing, and a worker finishes a move by itself."""
    balancer = Balancer(settings, functools.partial(change_role, state_dir))
    membership = Membership(state_dir, "balancer")
    membership.update(state="ready")
    membership.beat()
    logger.info("Balancing for a ttft of %g ms and an itl of %g ms", settings.ttft, settings.itl)
    last_error = None
    while True:
        try:
            await asyncio.to_thread(lambda: balancer.step(processes(state_dir)))
            last_error = None
        except (BatonError, OSError) as error:
            if str(error) != last_error:
                last_error = str(error)
                logger.warning("Cannot list the workers, and will try again: %s", error)
        await asyncio.sleep(settings.interval_seconds)
