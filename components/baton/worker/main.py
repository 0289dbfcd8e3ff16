"""`python -m worker`."""

import gc
import logging
import os
import sys

import uvloop

from baton.runtime.descriptors import raise_descriptor_limit
from baton.runtime.environment import prepare_dynamo
from baton.runtime.lifecycle import exit_status
from baton.runtime.log_relay import relay_logs
from baton.runtime.logs import configure_logging, tracebacks_only_in_the_log
from baton.runtime.members import Membership
from baton.runtime.state import StateDir
from baton.settings.dump import dump_json, write_dump
from baton.settings.media import media_variables
from baton.settings.resolve import resolve

logger = logging.getLogger(__name__)


def main() -> int:
    return exit_status(_run)


def _run() -> None:
    worker = resolve(sys.argv[1:], os.environ)
    configure_logging(worker.settings.log_json)
    for notice in worker.notices:
        logger.warning("%s", notice)
    write_dump(worker, os.environ)
    if worker.settings.dry_run:
        print(dump_json(worker, os.environ))
        return
    logger.info("Using the %s engine: %s", worker.engine, worker.engine_reason)
    state_dir = StateDir.of_process(worker.settings.state_dir)
    # Port 0 is any free one. It serves metrics, health, and the tokenizer for the frontend.
    prepare_dynamo(
        worker.settings, state_dir, {"DYN_SYSTEM_PORT": "0"} | media_variables(worker.settings)
    )
    os.environ.pop("DYN_HEALTH_CHECK_ENABLED", None)  # the worker runs that check itself
    raise_descriptor_limit()
    relay_logs()

    gc.disable()  # nothing that imports make is garbage, now or in a later collection
    from baton.worker.server import Worker  # imports dynamo

    gc.freeze()
    gc.enable()
    with tracebacks_only_in_the_log():
        uvloop.run(Worker(worker, Membership(state_dir, worker.role)).run())
