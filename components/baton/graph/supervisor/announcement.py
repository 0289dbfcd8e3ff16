"""The ready line, and a request to try."""

import json
import shlex

from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.supervisor.readiness import DECODING_ROLES, example_request
from baton.runtime.addresses import http_url, reachable


def ready_message(plan: LaunchPlan) -> str:
    ours_first = (*plan.local_launches, *plan.launches) if plan.node else plan.launches
    frontend = next(launch for launch in ours_first if launch.role == "frontend")
    settings = plan.frontends[frontend.name]
    text = f"\nBaton is ready at {http_url(settings.host, settings.port)}\n"
    if frontend.node not in (None, plan.node and plan.node.name):
        text += f"That address is on the node {frontend.node}.\n"
    if gateway := next((launch for launch in ours_first if launch.role == "gateway"), None):
        assert gateway.host and gateway.port
        url = http_url(gateway.host, gateway.port)
        if any(flag.startswith("--tls-cert-path=") for flag in gateway.argv):
            url = url.replace("http:", "https:", 1)
        text += f"The gateway is at {url}\n"
    if worker := next((worker for worker in plan.workers if worker.role in DECODING_ROLES), None):
        path, body = example_request(worker)
        text += (
            f"\n  curl {shlex.quote(http_url(reachable(settings.host), settings.port) + path)}"
            " -H 'Content-Type: application/json'"
            f" -d {shlex.quote(json.dumps(body | {'max_tokens': 64}))}\n"
        )
    return text
