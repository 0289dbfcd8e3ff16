"""What Dynamo must be told before requests with images can pass through it."""

from baton.contract.limits import MAX_IMAGE_BYTES
from baton.settings.worker import WorkerSettings

BODY_LIMIT_VARIABLE = "DYN_HTTP_BODY_LIMIT_MB"

# Base64 adds a third. The rest is a margin, so that the worker's clearer error comes first.
_REQUEST_MIB = 2 * MAX_IMAGE_BYTES // 2**20


def media_variables(settings: WorkerSettings) -> dict[str, str]:
    """Defaults for the environment of this worker, and of any frontend that serves it."""
    if settings.modality == "text":
        return {}
    variables = {
        BODY_LIMIT_VARIABLE: str(_REQUEST_MIB),
        "DYN_MM_MAX_DATA_URL_MB": str(_REQUEST_MIB),
        "DYN_TCP_MAX_MESSAGE_SIZE": str(2 * _REQUEST_MIB * 2**20),
    }
    return variables | ({"DYN_MM_ALLOW_INTERNAL": "1"} if settings.allow_private_media_urls else {})
