"""What is wrong with a graph that still answers, in words. Pure."""

from collections.abc import Iterator, Sequence

from baton.top.history import Reading
from baton.top.units import duration, speed

# Both must hold: a small pull is all latency, and a large one takes long on any link.
SLOW_BYTES_A_SECOND = 1e9
SLOW_PULL_SECONDS = 0.1


def findings(readings: Sequence[Reading]) -> Iterator[str]:
    prefills = [each.member for each in readings if each.member.role == "prefill"]
    if prefills and not any(member.state == "ready" for member in prefills):
        yield "No prefill worker is ready, so no request is split."
    for node in sorted({e.member.node or "" for e in readings if e.member.state == "unreachable"}):
        yield f"The node {node} does not answer."
    for reading in readings:
        for finding in _of_process(reading):
            yield f"{reading.member.name}: {finding}"


def _of_process(reading: Reading) -> Iterator[str]:
    window = reading.window
    if reading.member.state == "ready" and reading.member.metrics_url and not reading.now.series:
        yield "its metrics port does not answer; it may be frozen."
    if recomputed := window.value("baton_kv_transfers_total", outcome="recomputed"):
        handoffs = window.value("baton_kv_transfers_total")
        yield f"{recomputed:.0f} of {handoffs:.0f} handoffs were recomputed; its log says why."
    if (pull := window.mean("baton_kv_transfer_seconds") or 0) >= SLOW_PULL_SECONDS:
        moved = window.value("baton_kv_transfer_bytes_total")
        if (
            0
            < (rate := moved / window.value("baton_kv_transfer_seconds_sum"))
            < SLOW_BYTES_A_SECOND
        ):
            yield (
                f"slow transport: a pull takes {duration(pull)}, at {speed(rate)}. "
                "Check UCX_TLS and UCX_NET_DEVICES."
            )
    if expired := window.value("baton_kv_expired_leases_total"):
        yield f"leases that expired before any pull: {expired:.0f}."
    if preempted := window.value("baton_preemptions_total"):
        yield f"the KV pool is too small for its load; preemptions: {preempted:.0f}."
