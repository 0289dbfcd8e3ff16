"""Runs Dynamo's HTTP server and router until a signal stops them."""

import asyncio
import logging

from dynamo._core import EngineType, make_engine, run_input
from dynamo.llm import EntrypointArgs, KvRouterConfig, RouterConfig, RouterMode
from dynamo.runtime import DistributedRuntime

from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.frontend.no_delay import send_without_delay
from baton.frontend.settings import FrontendSettings
from baton.frontend.shedding import shed_connections
from baton.runtime.addresses import accepts, http_url, reachable
from baton.runtime.connection import connect
from baton.runtime.lifecycle import first_of, stop_event
from baton.runtime.members import Membership

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 10  # beyond the drain time
_MODES = {"kv": RouterMode.KV, "round-robin": RouterMode.RoundRobin, "random": RouterMode.Random}


async def serve(settings: FrontendSettings, membership: Membership, file_limit: int) -> None:
    runtime = connect(settings)
    stop = stop_event()
    serving = asyncio.create_task(_run_http(runtime, settings))
    tasks = Tasks()
    tasks.spawn(_announce(settings, membership))
    tasks.spawn(shed_connections(settings.own_address[1], file_limit))
    # A supervisor watches the state directory itself, and stops the frontend after the workers.
    needs_folder = settings.discovery_backend == "file" and not membership.is_supervised
    deleted = tasks.spawn(membership.until_deleted() if needs_folder else asyncio.Event().wait())
    try:
        await first_of(stop.wait(), asyncio.shield(serving), deleted, tasks.failed())
    finally:
        tasks.cancel()
        membership.update(state="draining")
        runtime.shutdown()
    seconds = settings.drain_seconds + _EXIT_SECONDS
    try:
        await asyncio.wait_for(serving, seconds)
    except TimeoutError:
        raise BatonError(f"Dynamo's HTTP server did not stop within {seconds} s") from None
    if not deleted.cancelled():  # `first_of` cancels it unless it ended first
        raise BatonError(
            "no worker can be found any longer: "
            f"the state directory {membership.state_dir.path} was deleted"
        )
    if not stop.is_set():
        raise BatonError("Dynamo's runtime stopped by itself; the lines above say why")


async def _run_http(runtime: DistributedRuntime, settings: FrontendSettings) -> None:
    host, port = settings.own_address
    arguments = EntrypointArgs(
        EngineType.Dynamic,
        namespace=settings.namespace,
        namespace_prefix=settings.namespace_prefix,
        http_host=host,
        http_port=port,
        enable_anthropic_api=settings.enable_anthropic_api,
        migration_limit=settings.migration_limit,
        router_config=_router_config(settings),
    )
    try:
        await run_input(runtime, "http", await make_engine(runtime, arguments))
    except Exception as error:  # Dynamo raises no narrower type
        raise BatonError(f"the HTTP server failed: {error}") from None


async def _announce(settings: FrontendSettings, membership: Membership) -> None:
    host, port = settings.own_address
    while not await accepts(reachable(host), port):
        await asyncio.sleep(0.02)
    send_without_delay(port)
    public_url = http_url(reachable(settings.host), settings.port)
    membership.update(state="ready", metrics_url=f"{public_url}/metrics")
    membership.beat()
    behind = f", behind the gateway on port {settings.port}" if settings.inner_port else ""
    logger.info("Listening at %s%s", http_url(host, port), behind)


def _router_config(settings: FrontendSettings) -> RouterConfig:
    kv = KvRouterConfig(
        overlap_score_credit=settings.router_kv_overlap_score_credit,
        prefill_load_scale=settings.router_prefill_load_scale,
        decode_active_request_weight=settings.router_decode_active_request_weight,
        router_temperature=settings.router_temperature,
        use_kv_events=settings.router_kv_events,
        router_event_threads=settings.router_event_threads,
        router_replica_sync=settings.router_replica_sync,
        conditional_disagg_enabled=settings.conditional_disagg,
        conditional_disagg_eff_isl_threshold=settings.conditional_disagg_tokens,
        conditional_disagg_eff_isl_ratio_threshold=settings.conditional_disagg_share,
    )
    return RouterConfig(
        _MODES[settings.router_mode],
        kv,
        active_decode_blocks_threshold=settings.active_decode_blocks_threshold,
        active_prefill_tokens_threshold=settings.active_prefill_tokens_threshold,
    )
