"""What an iteration's statistics say, in the contract's terms."""

from typing import Any

from baton.contract import StepLoad, StepReport

Stats = dict[str, Any]


def rank_of(stats: Stats) -> int:
    return stats.get("attentionDpRank") or 0


def step_report(stats: Stats) -> StepReport | None:
    counts = stats.get("inflightBatchingStats") or {}
    size, milliseconds = counts.get("numScheduledRequests"), stats.get("iterLatencyMS")
    # Statistics name no request, so a lone prompt of one token is taken for a health check.
    is_probe = size == counts.get("numCtxTokens") == 1 and not counts.get("numCtxKvTokens")
    if not size or milliseconds is None or is_probe:
        return None
    return StepReport(milliseconds / 1000, size, step_load(stats), rank_of(stats))


def step_load(stats: Stats) -> StepLoad | None:
    """None for a release that lacks any of the counts: a planner would take a 0 for no load."""
    try:
        counts = stats["inflightBatchingStats"]
        return StepLoad(
            prefill_requests=counts["numContextRequests"],
            prefill_tokens=counts["numCtxTokens"],
            prefill_kv_tokens=counts["numCtxKvTokens"],
            decode_requests=counts["numGenRequests"],
            decode_kv_tokens=counts["numGenKvTokens"],
            queued_prefill_requests=counts["numQueuedContextRequests"],
            queued_prefill_tokens=counts["numQueuedCtxTokens"],
            queued_decode_requests=counts["numQueuedGenRequests"] + counts["numPausedRequests"],
            queued_decode_kv_tokens=counts["numQueuedGenKvTokens"] + counts["numPausedKvTokens"],
        )
    except KeyError:
        return None
