"""The launches that stand in front of the workers: frontends, gateways and the balancer."""

from collections.abc import Sequence
from dataclasses import replace

from baton.balance.settings import BalanceSettings
from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.gateways.settings import API_KEY_VARIABLE, GatewaySettings
from baton.graph.plan.context import Environment, PlanContext
from baton.graph.plan.launch import Launch
from baton.graph.plan.namespaces import groups_by_model, prefix_argv
from baton.graph.spec.graph import Graph, Group
from baton.graph.spec.problems import Problems
from baton.runtime.addresses import http_url, reachable
from baton.runtime.binding import is_loopback
from baton.settings.media import media_variables
from baton.settings.schema.flags import fields_set, parse
from baton.settings.worker import WorkerSettings

Frontends = list[tuple[Launch, FrontendSettings]]

_MODULES = {"frontend": "baton.frontend", "gateway": "baton.gateways", "balancer": "baton.balance"}


def frontend_launches(
    context: PlanContext, workers: Sequence[Launch], port: int | None, problems: Problems
) -> Frontends:
    """The frontends of one node take consecutive ports."""
    graph, frontends = context.graph, Frontends()
    served = [launch.worker.settings for launch in workers if launch.worker]
    argv = _migration_argv(graph, served, problems) + graph.frontend_argv
    argv += () if port is None else (f"--port={port}",)
    defaults = {
        name: value
        for settings in served
        for name, value in media_variables(settings).items()
        if not context.environ.get(name)
    }
    for n, node in enumerate(graph.frontend_nodes):
        environment = context.environment(node).overridden_by(
            graph.frontend_env, graph.frontend_secrets
        )
        environment = replace(environment, values=defaults | environment.values)
        environ = context.environ_with(environment)
        with problems.noted(f"{graph.place('frontend')}: frontend: "):
            own, given = argv, fields_set(FrontendSettings, argv, environ)
            if len(graph.frontend_nodes) > 1 and "router_replica_sync" not in given:
                own += ("--router-replica-sync=true",)
            if earlier := graph.frontend_nodes[:n].count(node):
                own += (f"--port={parse(FrontendSettings, own, environ).port + earlier}",)
            own += prefix_argv(context, parse(FrontendSettings, own, environ), environment)
            settings = parse(FrontendSettings, own, environ)
            name = _name("frontend", n, len(graph.frontend_nodes))
            launch = _launch(context, name, "frontend", own, node, environment)
            frontends.append((_listening(launch, settings), settings))
    return frontends


def gateway_launches(
    context: PlanContext, frontends: Sequence[Launch], problems: Problems
) -> list[Launch]:
    """One beside the frontends of each node, so that none of them has to leave loopback."""
    graph, launches = context.graph, list[Launch]()
    if graph.gateway_argv is None:
        return launches
    nodes = list(dict.fromkeys(launch.node for launch in frontends))
    for n, node in enumerate(nodes):
        behind = [
            (launch.host or "", launch.port or 0) for launch in frontends if launch.node == node
        ]
        urls = (f"--frontend-url={http_url(reachable(host), port)}" for host, port in behind)
        argv = (*graph.gateway_argv, *urls)
        key = {API_KEY_VARIABLE: graph.api_key} if graph.api_key else {}
        environment = context.environment(node).overridden_by({}, key)
        with problems.noted(f"{graph.place('gateway')}: gateway: "):
            settings = parse(GatewaySettings, argv, context.environ_with(environment))
            name = _name("gateway", n, len(nodes))
            launch = _launch(context, name, "gateway", argv, node, environment)
            launches.append(_listening(launch, settings))
            secret = environment.secrets.get(API_KEY_VARIABLE)
            if settings.api_key or (secret and not secret.optional):
                _keep_on_loopback(context, [host for host, _ in behind], problems)
    return launches


def balancer_launches(context: PlanContext, problems: Problems) -> list[Launch]:
    graph, node = context.graph, context.graph.frontend_nodes[0]
    if graph.balance_argv is None:
        return []
    argv, environment = graph.balance_argv, context.environment(node)
    with problems.noted(f"{graph.place('balance')}: balance: "):
        settings = parse(BalanceSettings, argv, context.environ_with(environment))
        _check_minimums(context, settings)
        return [_launch(context, "balancer", "balancer", argv, node, environment)]
    return []


def _check_minimums(context: PlanContext, settings: BalanceSettings) -> None:
    """They hold for each split model. If there is none, every model falls short."""

    def count(groups: Sequence[Group], role: str) -> int:
        return sum(group.replicas for group in groups if group.role == role)

    models = groups_by_model(context)
    split = {model: groups for model, groups in models.items() if count(groups, "prefill")}
    for model, groups in (split or models).items():
        whose = model if len(models) > 1 else "the graph"
        for role, fewest in ("prefill", settings.min_prefill), ("decode", settings.min_decode):
            if (found := count(groups, role)) < fewest:
                raise BatonError(
                    f"min-{role} is {fewest}, but {whose} has {found} {role} workers; add some"
                )


def _migration_argv(
    graph: Graph, workers: Sequence[WorkerSettings], problems: Problems
) -> tuple[str, ...]:
    """Older launch scripts give the limit to workers, but the frontend is what migrates."""
    limits = {settings.migration_limit for settings in workers}
    flags = {f"--migration-limit={limit}" for limit in limits if limit is not None}
    own = {flag for flag in graph.frontend_argv if flag.startswith("--migration-limit=")}
    if len(flags | own) > 1:
        problems.append(
            f"{graph.place('frontend', 'migration-limit')}: migration-limit has more than one "
            "value; set it once, under `frontend`"
        )
    return tuple(flags)


def _keep_on_loopback(context: PlanContext, hosts: Sequence[str], problems: Problems) -> None:
    place = context.graph.place("frontend", "host")
    problems.extend(
        f"{place}: the frontend would listen on {host}, where clients could go round the "
        "gateway's API key; set `host` under `gateway` instead"
        for host in hosts
        if not is_loopback(host)
    )


def _name(role: str, n: int, count: int) -> str:
    return role if count == 1 else f"{role}-{n}"


def _launch(
    context: PlanContext,
    name: str,
    role: str,
    argv: tuple[str, ...],
    node: str | None,
    environment: Environment,
) -> Launch:
    return Launch(
        name=name,
        role=role,
        module=_MODULES[role],
        argv=argv,
        env=environment.values,
        restart="on-failure",
        drain_seconds=0,
        heartbeat_seconds=context.graph.heartbeat_seconds,
        start_seconds=context.graph.start_seconds,
        group=role,
        nodes=(node,) if node else (),
        gpus=0,
        secrets=environment.secrets,
    )


def _listening(launch: Launch, settings: FrontendSettings | GatewaySettings) -> Launch:
    return replace(
        launch, host=settings.host, port=settings.port, drain_seconds=settings.drain_seconds
    )
