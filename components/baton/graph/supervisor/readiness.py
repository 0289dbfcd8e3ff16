"""Asks a graph's frontends whether they route to all of its workers, and words the ready line."""

import asyncio
import http.client
import json
import math
import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.graph.control.nodes import NodeStatus, call_node, current_nodes
from baton.graph.plan.launch_plan import LaunchPlan
from baton.runtime.addresses import http_url, model_ready_path, reachable
from baton.runtime.control import NoAnswerError
from baton.runtime.fetch import fetch
from baton.runtime.lifecycle import in_thread
from baton.runtime.route_check import ROUTE_CHECK
from baton.runtime.state import StateDir
from baton.settings.resolve import ResolvedWorker
from baton.settings.worker import DECODING_ROLES

STARTING_STATES = ("starting", "restarting")

_POLL_SECONDS = 0.05
_REQUEST_SECONDS = 5
_ROUTING_SECONDS = 30


async def until_routable(state_dir: StateDir, start_seconds: float = 0) -> None:
    """Until each frontend, on whichever node, routes to every worker that is ready.

    It waits longer while some process is starting, but no more than `start_seconds`, if given.
    """
    deadline = time.monotonic() + _ROUTING_SECONDS
    latest = deadline + (start_seconds or math.inf)
    while True:
        nodes: list[NodeStatus] = []
        try:
            nodes = await in_thread(current_nodes, state_dir)
            problem = await in_thread(_problem_of, nodes, state_dir)
        except OSError as error:
            problem = str(error)
        if not problem:
            return
        members = [member for node in nodes for member in node.members]
        if any(member.group and member.state in STARTING_STATES for member in members):
            deadline = min(time.monotonic() + _ROUTING_SECONDS, latest)
        if time.monotonic() > deadline:
            started = "every worker has started" if deadline < latest else "the time to start is up"
            raise BatonError(f"{started}, but {problem}")
        await asyncio.sleep(_POLL_SECONDS)


def _problem_of(nodes: Sequence[NodeStatus], state_dir: StateDir) -> str | None:
    ready = [member for node in nodes for member in node.members if member.state == "ready"]
    roles = {member.name: member.role for member in ready if member.is_worker}
    frontend_nodes = {member.node or "" for member in ready if member.role == "frontend"}
    if not frontend_nodes:
        return "no frontend is ready"
    if not any(role in DECODING_ROLES for role in roles.values()):
        return "none is ready to decode"
    for node in (node for node in nodes if node.name in frontend_nodes):
        try:
            answer = call_node(state_dir, node, "routing", {"roles": roles}, _ROUTING_SECONDS)
        except NoAnswerError as error:
            return str(error)
        if answer["problem"]:
            return str(answer["problem"])
    return None


def routing_problem(
    plan: LaunchPlan,
    environ: Mapping[str, str],
    roles: Mapping[str, str] | None = None,
    frontend: FrontendSettings | None = None,
) -> str | None:
    """What still keeps a request from taking the graph's path; None if nothing does.

    `roles` names the workers to expect, each with the role that it has now.
    """
    frontend = frontend or plan.frontend
    roles = {launch.name: launch.role for launch in plan.launches} if roles is None else roles
    # The router turns to a prefill worker a moment after it has listed one.
    can_ask = environ.get("DYN_DISABLE_FRONTEND_NVEXT", "0").lower() in ("", "0", "false")
    try:
        if problems := listing_problems(plan, roles, frontend):
            return "; ".join(problems.values())
        for worker, _ in _models(plan, roles):
            is_split = _is_split(plan, roles, worker.served_model_name)
            if is_split and can_ask and not _routes_through_prefill(frontend, worker):
                model = worker.served_model_name
                return f"the frontend does not send requests for {model} through a prefill worker"
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"the frontend does not answer: {error}"
    return None


def listing_problems(
    plan: LaunchPlan, roles: Mapping[str, str], frontend: FrontendSettings
) -> dict[str, str]:
    """By model. Unlike `routing_problem`, it sends no trial request, and raises with no answer."""
    return {
        worker.served_model_name: problem
        for worker, counts in _models(plan, roles)
        if (problem := _missing_workers(frontend, worker.served_model_name, counts))
    }


def listed_models(frontend: FrontendSettings) -> list[str]:
    return [model["id"] for model in _ask(frontend, "/v1/models").get("data", ())]


def example_request(worker: ResolvedWorker) -> tuple[str, dict[str, Any]]:
    """The path and body of a request on a route that this worker offers."""
    question = "Why is the sky blue?"
    body: dict[str, Any] = {"model": worker.served_model_name}
    if "chat" in worker.settings.endpoint_types:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": question}]}
    return "/v1/completions", body | {"prompt": question}


def _models(
    plan: LaunchPlan, roles: Mapping[str, str]
) -> list[tuple[ResolvedWorker, Counter[str]]]:
    """For each model, a worker that answers, and how many workers have each role."""
    served = [
        (launch.worker, roles[launch.name])
        for launch in plan.launches
        if launch.worker and launch.worker.settings.endpoint_types != "none"
        if roles.get(launch.name) not in (None, "encode")  # an encoder is called by other workers
    ]
    decoders = {
        worker.served_model_name: worker for worker, role in served if role in DECODING_ROLES
    }
    return [
        (worker, Counter(role for other, role in served if other.served_model_name == model))
        for model, worker in decoders.items()
    ]


def _is_split(plan: LaunchPlan, roles: Mapping[str, str], model: str) -> bool:
    """During an apply a model has two namespaces, and no handoff crosses between them."""
    present = {
        (launch.suffix, roles.get(launch.name)) for launch in plan.launches if launch.model == model
    }
    return any(role == "prefill" and (suffix, "decode") in present for suffix, role in present)


def _missing_workers(
    frontend: FrontendSettings, model: str, roles: Mapping[Any, int]
) -> str | None:
    # Asked first, since the frontend logs an error for each question about an unknown model.
    if model not in listed_models(frontend):
        return f"the frontend does not list the model {model}; its lines above may say why"
    report = _ask(frontend, model_ready_path(model))
    listed: Counter[str] = Counter()
    for namespace in report.get("namespaces", {}).values():
        listed.update({role: entry["workers"] for role, entry in namespace["worker_types"].items()})
    for role, count in roles.items():
        if listed[role] < count:
            return (
                f"the frontend routes to {listed[role]} of the {count} {role} workers of {model}. "
                "The workers of one endpoint must agree on their role, block size, context and "
                "chat template"
            )
    return None if report.get("ready") else f"the frontend cannot serve {model}: {report}"


def _routes_through_prefill(frontend: FrontendSettings, worker: ResolvedWorker) -> bool:
    path, body = "/v1/completions", {"model": worker.served_model_name, "prompt": [0]}
    if "completions" not in worker.settings.endpoint_types:
        path, body = example_request(worker)
    extensions = {"annotations": [ROUTE_CHECK], "extra_fields": ["worker_id"]}
    answer = _ask(frontend, path, body | {"max_tokens": 1, "nvext": extensions})
    used = answer.get("nvext", {}).get("worker_id", {})
    return used.get("prefill_worker_id") not in (None, used.get("decode_worker_id"))


def _ask(frontend: FrontendSettings, path: str, body: object = None) -> dict[str, Any]:
    host, port = frontend.own_address
    url = http_url(reachable(host), port) + path
    data = None if body is None else json.dumps(body)
    _, text = fetch(url, _REQUEST_SECONDS, data, {"Content-Type": "application/json"})
    return dict(json.loads(text))


def ready_message(plan: LaunchPlan) -> str:
    """The ready line, and a request to try for each model."""
    frontend, settings = plan.nearest("frontend")[0], plan.frontend
    text = f"\nBaton is ready at {http_url(settings.host, settings.port)}\n"
    if frontend.node not in (None, plan.node_name):
        text += f"That address is on the node {frontend.node}.\n"
    if gateways := plan.nearest("gateway"):
        gateway = gateways[0]
        assert gateway.host and gateway.port
        url = http_url(gateway.host, gateway.port)
        if any(flag.startswith("--tls-cert-path=") for flag in gateway.argv):
            url = url.replace("http:", "https:", 1)
        text += f"The gateway is at {url}\n"
    decoders: dict[str, ResolvedWorker] = {}
    for worker in plan.workers:
        if worker.role in DECODING_ROLES:
            decoders.setdefault(worker.served_model_name, worker)
    if len(decoders) > 1:
        text += f"Its models are {', '.join(decoders)}\n"
    for worker in decoders.values():
        path, body = example_request(worker)
        text += (
            f"\n  curl {shlex.quote(http_url(reachable(settings.host), settings.port) + path)}"
            " -H 'Content-Type: application/json'"
            f" -d {shlex.quote(json.dumps(body | {'max_tokens': 64}))}\n"
        )
    return text
