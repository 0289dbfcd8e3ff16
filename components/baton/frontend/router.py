"""The frontend's flags, as the configuration of Dynamo's router."""

from dynamo.llm import KvRouterConfig, RouterConfig, RouterMode

from baton.frontend.settings import FrontendSettings

_MODES = {"kv": RouterMode.KV, "round-robin": RouterMode.RoundRobin, "random": RouterMode.Random}


def router_config(settings: FrontendSettings) -> RouterConfig:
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
