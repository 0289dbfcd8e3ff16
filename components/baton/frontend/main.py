"""`python -m baton.frontend`."""

import os
import sys

import uvloop

from baton.frontend.broker import start_broker
from baton.frontend.settings import FrontendSettings
from baton.frontend.shedding import KEEP_ALIVE_VARIABLE
from baton.runtime.addresses import check_free
from baton.runtime.descriptors import FEW_FILES, raise_descriptor_limit
from baton.runtime.environment import broker_url, prepare_dynamo, without_proxy_for_addresses
from baton.runtime.lifecycle import exit_status
from baton.runtime.log_relay import relay_logs
from baton.runtime.logs import FRONTEND_REQUESTS, QUIET_DYNAMO, configure_logging
from baton.runtime.members import Membership
from baton.runtime.state import StateDir
from baton.settings.schema.flags import parse

_DYNAMO_DEFAULTS = {
    # Dynamo's own buckets are a factor of two apart, which is too coarse for a percentile.
    "DYN_METRICS_TTFT_COUNT": "48",
    "DYN_METRICS_ITL_COUNT": "48",
    "DYN_METRICS_REQUEST_DURATION_COUNT": "48",
    "DYN_METRICS_REQUEST_DURATION_MIN": "0.01",
    # Headers wait this long for the first token, so that a refusal has a real HTTP status even if
    # it comes from decode, after the prefill.
    "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "30000",
}


def main() -> int:
    return exit_status(_run)


def _dynamo_defaults(settings: FrontendSettings, file_limit: int) -> dict[str, str]:
    defaults = dict(_DYNAMO_DEFAULTS)
    # Keep-alives tell a slow stream from an idle connection. They also defeat a client's read
    # timeout, so they are sent only by a frontend that may run out of files.
    if file_limit < FEW_FILES:
        defaults[KEEP_ALIVE_VARIABLE] = "5000"
    if not settings.enable_admin_api:
        defaults["DYN_DISABLE_FRONTEND_ADMIN_API"] = "1"
    if settings.log_requests:
        defaults["DYN_LOG"] = f"{QUIET_DYNAMO},{FRONTEND_REQUESTS}"
    return defaults


def _run() -> None:
    settings = parse(FrontendSettings, sys.argv[1:], os.environ, prog="python -m baton.frontend")
    configure_logging(settings.log_json)
    check_free(*settings.own_address, "--inner-port" if settings.inner_port else "--port")
    state_dir = StateDir.of_process(settings.state_dir)
    os.environ.pop("DYN_SYSTEM_PORT", None)  # it is meant for a worker that shares our environment
    file_limit = raise_descriptor_limit()
    prepare_dynamo(settings, state_dir, _dynamo_defaults(settings, file_limit))
    os.environ.update(without_proxy_for_addresses(os.environ))
    if relay_logs(is_behind_gateway=bool(settings.inner_port)):
        os.environ.setdefault("DYN_LOGGING_CONSOLE_FORMAT", "jsonl")  # for the editor of its lines
    if os.environ.get("DYN_ZMQ_BROKER_URL") == broker_url(state_dir.sockets):
        start_broker(state_dir.sockets)

    from baton.frontend.server import serve  # imports dynamo

    uvloop.run(serve(settings, Membership(state_dir, "frontend"), file_limit))
