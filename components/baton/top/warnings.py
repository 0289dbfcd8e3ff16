"""What is wrong with a graph that still answers, in words. Pure."""

from collections.abc import Iterator, Sequence

from baton.top.history import ProcessMetrics
from baton.top.units import format_duration, format_speed

# Both must hold: a small pull is all latency, and a large one takes long on any link.
SLOW_BYTES_PER_SECOND = 1e9
SLOW_PULL_SECONDS = 0.1


def find_warnings(processes: Sequence[ProcessMetrics]) -> Iterator[str]:
    members = [process.member for process in processes]
    prefills = [member for member in members if member.role == "prefill"]
    if prefills and not any(member.state == "ready" for member in prefills):
        yield "No prefill worker is ready, so no request is split."
    for node in sorted({member.node or "" for member in members if member.state == "unreachable"}):
        yield f"The node {node} does not answer."
    for process in processes:
        for warning in _process_warnings(process):
            yield f"{process.member.name}: {warning}"


def _process_warnings(process: ProcessMetrics) -> Iterator[str]:
    window = process.window
    if process.member.state == "ready" and process.member.metrics_url and not process.now.series:
        yield "its metrics port does not answer; it may be frozen."
    if recomputed := window.value("baton_kv_transfers_total", outcome="recomputed"):
        handoffs = window.value("baton_kv_transfers_total")
        yield f"{recomputed:.0f} of {handoffs:.0f} handoffs were recomputed; its log says why."
    if (pull := window.mean("baton_kv_transfer_seconds") or 0) >= SLOW_PULL_SECONDS:
        moved = window.value("baton_kv_transfer_bytes_total")
        rate = moved / window.value("baton_kv_transfer_seconds_sum")
        if 0 < rate < SLOW_BYTES_PER_SECOND:
            yield (
                f"slow transport: a pull takes {format_duration(pull)}, at {format_speed(rate)}. "
                "Check UCX_TLS and UCX_NET_DEVICES."
            )
    if expired := window.value("baton_kv_expired_leases_total"):
        yield f"leases that expired before any pull: {expired:.0f}."
    if preempted := window.value("baton_preemptions_total"):
        yield f"the KV pool is too small for its load; preemptions: {preempted:.0f}."
