"""The request of a health check, from `--health-check-payload`."""

from typing import Any

from baton.contract import EngineInfo, Layout, Sampling
from baton.contract.limits import refusal
from baton.errors import BatonError
from baton.worker.serving.dynamo_request import (
    HEALTH_CHECK,
    DynamoRequest,
    RefusedError,
    to_request,
)

_ONE_TOKEN = {"token_ids": [0], "stop_conditions": {"max_tokens": 1}, "sampling_options": {}}
_NO_LIMIT = 2**31
_ANY_ENGINE = EngineInfo(
    Layout("", "", "", 1),
    "",
    _NO_LIMIT,
    _NO_LIMIT,
    _NO_LIMIT,
    _NO_LIMIT,
    gives_prompt_logprobs=True,
)


def health_check_request(
    payload: DynamoRequest | None, info: EngineInfo = _ANY_ENGINE
) -> dict[str, Any]:
    """A bad payload would later look like a failed worker. Without `info`, no size is checked."""
    body = {**_ONE_TOKEN, **(payload or {}), HEALTH_CHECK: True}
    if "aggregated" in info.role_refusals:  # an encode worker ignores the payload
        return {HEALTH_CHECK: True}
    try:
        request = to_request(body, "canary", Sampling())
        problem = refusal(request, info)
    except (RefusedError, TypeError, AttributeError) as error:
        problem = str(error)
    if problem is not None:
        raise BatonError(f"--health-check-payload is not a request that can be served: {problem}")
    return body
