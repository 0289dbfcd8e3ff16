"""What is wrong with a graph that still answers, in words. Pure."""

from collections.abc import Iterator, Sequence

from baton.slow_transport import ADVICE, are_pulls_slow
from baton.top.history import ProcessMetrics
from baton.top.models import served_models, workers_of
from baton.top.units import format_duration, format_speed

TRANSPORT = "baton_kv_transport"


def find_warnings(processes: Sequence[ProcessMetrics]) -> Iterator[str]:
    members = [process.member for process in processes]
    yield from _prefill_warnings(processes)
    for node in sorted({member.node or "" for member in members if member.state == "unreachable"}):
        yield f"The node {node} does not answer."
    for process in processes:
        for warning in _process_warnings(process):
            yield f"{process.member.name}: {warning}"


def _prefill_warnings(processes: Sequence[ProcessMetrics]) -> Iterator[str]:
    def lacks_prefill(workers: Sequence[ProcessMetrics]) -> bool:
        states = {worker.member.state for worker in workers if worker.member.role == "prefill"}
        return bool(states) and "ready" not in states

    if len(models := served_models(processes)) < 2:
        if lacks_prefill(processes):
            yield "No prefill worker is ready, so no request is split."
        return
    for model in models:
        if lacks_prefill(workers_of(model, processes)):
            yield f"No prefill worker of {model} is ready, so none of its requests is split."


def _transport_warnings(process: ProcessMetrics) -> Iterator[str]:
    window = process.window
    count = window.value("baton_kv_transfer_seconds_count")
    seconds = window.value("baton_kv_transfer_seconds_sum")
    moved = window.value("baton_kv_transfer_bytes_total")
    causes = []
    if staged := process.now.label_values(TRANSPORT, "transport", path="staged"):
        causes.append(f"over {' and '.join(staged)} a processor copies each byte")
    if are_pulls_slow(count, moved, seconds):
        pull, speed = format_duration(seconds / count), format_speed(moved / seconds)
        causes.append(f"a pull takes {pull}, at {speed}")
    if causes:
        yield f"slow transport: {', and '.join(causes)}. {ADVICE}"


def _process_warnings(process: ProcessMetrics) -> Iterator[str]:
    window = process.window
    if process.member.state == "ready" and process.member.metrics_url and not process.now.series:
        yield "its metrics port does not answer; it may be frozen."
    if recomputed := window.value("baton_kv_transfers_total", outcome="recomputed"):
        handoffs = window.value("baton_kv_transfers_total")
        yield f"{recomputed:.0f} of {handoffs:.0f} handoffs were recomputed; its log says why."
    yield from _transport_warnings(process)
    if expired := window.value("baton_kv_expired_leases_total"):
        yield f"leases that expired before any pull: {expired:.0f}."
    if preempted := window.value("baton_preemptions_total"):
        yield f"the KV pool is too small for its load; preemptions: {preempted:.0f}."
