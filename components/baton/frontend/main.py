"""`python -m baton.frontend`."""

import os
import sys

import uvloop

from baton.frontend.broker import start_broker
from baton.frontend.settings import FrontendSettings
from baton.runtime.addresses import check_free
from baton.runtime.environment import broker_url, prepare_dynamo
from baton.runtime.lifecycle import exit_status
from baton.runtime.logs import configure_logging
from baton.runtime.members import Membership
from baton.runtime.state import StateDir
from baton.settings.declare import parse

_DYNAMO_DEFAULTS = {
    "DYN_DISABLE_FRONTEND_ADMIN_API": "1",  # it asks for no credentials
    # Headers wait this long for the first token, so that a refusal has a real HTTP status even if
    # it comes from decode, after the prefill.
    "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "30000",
}


def main() -> int:
    return exit_status(_run)


def _run() -> None:
    settings = parse(FrontendSettings, sys.argv[1:], os.environ, prog="python -m baton.frontend")
    configure_logging()
    check_free(settings.host, settings.port)
    state_dir = StateDir.of_process(settings.state_dir)
    os.environ.pop("DYN_SYSTEM_PORT", None)  # it is meant for a worker that shares our environment
    prepare_dynamo(settings, state_dir, _DYNAMO_DEFAULTS)
    if os.environ.get("DYN_ZMQ_BROKER_URL") == broker_url(state_dir.sockets):
        start_broker(state_dir.sockets)

    from baton.frontend.server import serve  # imports dynamo

    uvloop.run(serve(settings, Membership(state_dir, "frontend")))
