"""Asks a frontend whether it routes to all of a graph's workers."""

import http.client
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from baton.frontend.settings import FrontendSettings
from baton.graph.plan import Plan
from baton.runtime.addresses import reachable
from baton.runtime.route_check import ROUTE_CHECK
from baton.settings.resolve import ResolvedWorker

ANSWERING_ROLES = ("decode", "aggregated")

_REQUEST_SECONDS = 5


def routing_problem(plan: Plan, environ: Mapping[str, str]) -> str | None:
    """What still keeps a request from taking the graph's path; None if nothing does."""
    served = [worker for worker in plan.workers if worker.settings.endpoint_types != "none"]
    answering = {
        worker.served_model_name: worker for worker in served if worker.role in ANSWERING_ROLES
    }
    try:
        for model, worker in answering.items():
            roles = Counter(each.role for each in served if each.served_model_name == model)
            if problem := _missing_workers(plan.frontend, model, roles):
                return problem
            # The router turns to a prefill worker a moment after it has listed one.
            can_ask = environ.get("DYN_DISABLE_FRONTEND_NVEXT", "0").lower() in ("", "0", "false")
            if roles["prefill"] and roles["decode"] and can_ask and not _splits(plan, worker):
                return "the frontend does not send requests through a prefill worker"
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"the frontend does not answer: {error}"
    return None


def example_request(worker: ResolvedWorker) -> tuple[str, dict[str, Any]]:
    """The path and body of a request on a route that this worker offers."""
    question = "Why is the sky blue?"
    body: dict[str, Any] = {"model": worker.served_model_name}
    if "chat" in worker.settings.endpoint_types:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": question}]}
    return "/v1/completions", body | {"prompt": question}


def _missing_workers(
    frontend: FrontendSettings, model: str, roles: Mapping[Any, int]
) -> str | None:
    # Asked first, since the frontend logs an error for each question about an unknown model.
    if model not in (each["id"] for each in _ask(frontend, "/v1/models").get("data", ())):
        return f"the frontend does not list the model {model}; its lines above may say why"
    # Dynamo drops one slash from the start of the name, which may be a path.
    report = _ask(frontend, f"/v1/models//{quote(model, safe='')}/ready")
    listed: Counter[str] = Counter()
    for namespace in report.get("namespaces", {}).values():
        listed.update({role: each["workers"] for role, each in namespace["worker_types"].items()})
    for role, count in roles.items():
        if listed[role] < count:
            return (
                f"the frontend routes to {listed[role]} of the {count} {role} workers. The workers "
                "of one endpoint must agree on their role, block size, context and chat template"
            )
    return None if report.get("ready") else f"the frontend cannot serve {model}: {report}"


def _splits(plan: Plan, worker: ResolvedWorker) -> bool:
    path, body = "/v1/completions", {"model": worker.served_model_name, "prompt": [0]}
    if "completions" not in worker.settings.endpoint_types:
        path, body = example_request(worker)
    extensions = {"annotations": [ROUTE_CHECK], "extra_fields": ["worker_id"]}
    answer = _ask(plan.frontend, path, body | {"max_tokens": 1, "nvext": extensions})
    used = answer.get("nvext", {}).get("worker_id", {})
    return used.get("prefill_worker_id") not in (None, used.get("decode_worker_id"))


def _ask(frontend: FrontendSettings, path: str, body: object = None) -> dict[str, Any]:
    # Not urllib, which would send this through the user's HTTP proxy.
    connection = http.client.HTTPConnection(
        reachable(frontend.host), frontend.port, _REQUEST_SECONDS
    )
    try:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return dict(json.loads(connection.getresponse().read()))
    finally:
        connection.close()
