"""The request with which Dynamo checks a worker's health."""

from typing import Any

from baton.contract import EngineInfo, Sampling
from baton.contract.limits import refusal
from baton.errors import BatonError
from baton.worker.requests import HEALTH_CHECK, Body, RefusedError, to_request

_ONE_TOKEN = {"token_ids": [0], "stop_conditions": {"max_tokens": 1}, "sampling_options": {}}


def canary(payload: Body | None, info: EngineInfo) -> dict[str, Any]:
    """Checked now, because a payload that no engine takes would look like a sick worker."""
    body = {**_ONE_TOKEN, **(payload or {}), HEALTH_CHECK: True}
    try:
        problem = refusal(to_request(body, "canary", Sampling()), info)
    except (RefusedError, TypeError, AttributeError) as error:
        problem = str(error)
    if problem is not None:
        raise BatonError(f"--health-check-payload is not a request that can be served: {problem}")
    return body
