"""Puts an open gateway on each frontend's port, and moves the frontend to an inner one."""

from collections.abc import Mapping
from dataclasses import replace

from baton.frontend.settings import INNER_HOST, FrontendSettings
from baton.gateways.settings import API_KEY_VARIABLE, MAX_BODY_MB, OPEN_ROLE
from baton.graph.plan.context import PlanContext
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.runtime.addresses import http_url, reachable
from baton.settings.media import BODY_LIMIT_VARIABLE
from baton.settings.schema.flags import parse

_DYNAMO_BODY_MB = 45


def with_open_gateways(plan: LaunchPlan, inner_ports: Mapping[str, int]) -> LaunchPlan:
    """`inner_ports` has a port for each frontend of this node, which only this node can choose."""
    launches, frontends = {launch.name: launch for launch in plan.launches}, dict(plan.frontends)
    shortcuts = {}
    for name, port in inner_ports.items():
        public = frontends[name]
        frontends[name] = replace(public, inner_port=port)
        launches[name], gateway = behind_open_gateway(plan.context, launches[name], port)
        launches[gateway.name] = gateway
        shortcuts[_url_flag(public.host, public.port)] = _url_flag(INNER_HOST, port)
    for launch in plan.local_launches:
        if launch.role == "gateway":  # its requests would otherwise pass through two gateways
            argv = tuple(shortcuts.get(word, word) for word in launch.argv)
            launches[launch.name] = replace(launch, argv=argv)
    return replace(plan, launches=tuple(launches.values()), frontends=frontends)


def behind_open_gateway(
    context: PlanContext, frontend: Launch, inner_port: int
) -> tuple[Launch, Launch]:
    """The frontend on its inner port, and the gateway that takes its `host` and `port`."""
    environ = {**context.environ, **frontend.env}
    settings = parse(FrontendSettings, frontend.argv, environ)
    environment = context.environment(frontend.node).overridden_by({API_KEY_VARIABLE: ""}, {})
    argv = (
        "--open",
        f"--host={settings.host}",
        f"--port={settings.port}",
        _url_flag(INNER_HOST, inner_port),
        f"--max-body-mb={_body_limit_mb(environ)}",
        f"--drain-seconds={settings.drain_seconds}",
        *(["--log-json"] if settings.log_json else []),
    )
    gateway = replace(
        frontend,
        name=open_gateway_name(frontend.name),
        role=OPEN_ROLE,
        group=OPEN_ROLE,
        module="baton.gateways",
        argv=argv,
        env=environment.values,
        secrets=environment.secrets,
        # The frontend's launch already claims this address, and a second claim would conflict.
        host=None,
        port=None,
    )
    return replace(frontend, argv=(*frontend.argv, f"--inner-port={inner_port}")), gateway


def open_gateway_name(frontend: str) -> str:
    """No worker can have this name, since theirs end in a number."""
    return f"{frontend}-gateway"


def _url_flag(host: str, port: int) -> str:
    return f"--frontend-url={http_url(reachable(host), port)}"


def _body_limit_mb(frontend_environ: Mapping[str, str]) -> int:
    """The frontend's own, so that the gateway refuses no body that the frontend would take."""
    text = frontend_environ.get(BODY_LIMIT_VARIABLE, "").strip()
    given = int(text) if text.isdecimal() and len(text) < 20 else 0
    return min(given or _DYNAMO_BODY_MB, MAX_BODY_MB)
