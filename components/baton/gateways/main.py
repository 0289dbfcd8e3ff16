"""`python -m baton.gateways`."""

import logging
import os
import ssl
import sys

import uvloop

from baton.errors import BatonError
from baton.gateways.server import serve
from baton.gateways.settings import GatewaySettings
from baton.runtime.addresses import check_free
from baton.runtime.descriptors import raise_descriptor_limit
from baton.runtime.lifecycle import exit_status
from baton.runtime.log_relay import relay_logs
from baton.runtime.logs import configure_logging
from baton.runtime.members import Membership
from baton.runtime.state import StateDir
from baton.settings.schema.flags import parse

logger = logging.getLogger(__name__)


def main() -> int:
    return exit_status(_run)


def _run() -> None:
    settings = parse(GatewaySettings, sys.argv[1:], os.environ, prog="python -m baton.gateways")
    configure_logging(settings.log_json)
    tls = _tls_context(settings)
    if warning := settings.exposure_warning():
        logger.warning("Warning: %s", warning)
    check_free(settings.host, settings.port)
    relay_logs()
    membership = Membership(StateDir.of_process(settings.state_dir), settings.role)
    uvloop.run(serve(settings, tls, membership, raise_descriptor_limit()))


def _tls_context(settings: GatewaySettings) -> ssl.SSLContext | None:
    certificate, key = settings.tls_cert_path, settings.tls_key_path
    if certificate is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # else OpenSSL asks the terminal
    except OSError as error:
        reason = error.strerror
        if isinstance(error, ssl.SSLError):
            reason = "they must be PEM files that belong together, with no passphrase"
        raise BatonError(
            f"cannot use the certificate {certificate} with the key {key}: {reason}"
        ) from None
    return context
