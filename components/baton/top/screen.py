"""One frame of `baton top`. Pure. It reads the same without colour."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from baton.top.history import RATE_SECONDS, WINDOW_SECONDS, ProcessMetrics
from baton.top.models import served_models, share_of, workers_of
from baton.top.scrape import Scrape
from baton.top.units import ABSENT, format_count, format_duration, format_share, format_speed
from baton.top.warnings import TRANSPORT, find_warnings

# For each state of a block: its cell, its cell in ASCII, and its colour.
_CELLS = {
    "active": ("█", "#", "green"),
    "leased": ("▓", "+", "yellow"),
    "cached": ("░", "=", "cyan"),
    "free": ("·", ".", "bright_black"),
}
_STATE_COLOURS = {"ready": "green", "failed": "red", "unreachable": "red"}
_LATENCIES = {
    "First token": "dynamo_frontend_time_to_first_token_seconds",
    "Between tokens": "dynamo_frontend_inter_token_latency_seconds",
    "Whole request": "dynamo_frontend_request_duration_seconds",
}
_TEXT_COLUMNS = ("WORKER", "NODE", "ROLE", "STATE", "KV POOL")
_WIDE_COLUMNS = ("NODE", "USED", "LOAD/S", "QUEUE", "STEP", "PULL")
_DRAFTS = "baton_speculative_tokens_total"
_HOST_BLOCKS = "baton_kv_host_cache_blocks"
_HOST_COPIES = "baton_kv_host_blocks_total"
# The columns that appear only if some worker has their series, each with its line of the legend.
_OPTIONAL_COLUMNS = {
    "HOST": (_HOST_BLOCKS, "the share of the host cache that is filled"),
    "LOAD/S": (_HOST_COPIES, "blocks/s loaded from the host cache"),
    "DRAFTS": (_DRAFTS, "drafted tokens that were accepted"),
}
_WIDE = 110
_MAX_BAR = 30
_MIN_BAR = 7


def frame(
    processes: Sequence[ProcessMetrics], width: int, ascii_only: bool = False
) -> RenderableType:
    frontends = [process for process in processes if process.member.role == "frontend"]
    workers = [process for process in processes if process.member.is_worker]
    models = served_models(workers)
    # Warnings stand above the workers, since a short terminal cuts off the bottom.
    warnings = "".join(f"\n! {warning}" for warning in find_warnings(processes))
    span = "since the start"
    if any(process.is_windowed for process in processes):
        span = f"over {WINDOW_SECONDS} s"
    return Group(
        _traffic(frontends, models),
        Text(f"{warnings}\n" if warnings else "", "bold yellow"),
        *_worker_tables(workers, models, width, ascii_only),
        "",
        _legend(ascii_only, _optional_columns(workers, width)),
        Text(f"Rates are over {RATE_SECONDS} s at most; times, hits and warnings {span}.", "dim"),
    )


def bar_cells(blocks: Mapping[str, float], width: int) -> dict[str, int]:
    """Each state's cells. They fill the width, and a state with any block gets at least one."""
    total = sum(blocks.values())
    cells = {state: max(1, round(n / total * width)) for state, n in blocks.items() if n}
    if cells:
        widest = max(cells, key=lambda state: cells[state])
        cells[widest] += width - sum(cells.values())
    return cells


def _traffic(frontends: Sequence[ProcessMetrics], models: Sequence[str]) -> RenderableType:
    if not any(frontend.now.series for frontend in frontends):
        return Text("No frontend answers.", "bold red")
    if len(models) < 2:
        return _traffic_of("Frontend", frontends)
    return Group(
        *(_traffic_of(model, [share_of(model, each) for each in frontends]) for model in models)
    )


def _traffic_of(title: str, frontends: Sequence[ProcessMetrics]) -> RenderableType:
    now = sum((frontend.now for frontend in frontends), Scrape())
    recent = sum((frontend.recent for frontend in frontends), Scrape())
    window = sum((frontend.window for frontend in frontends), Scrape())
    requests = "dynamo_frontend_requests_total"
    summary = Text.assemble(
        (f"{title}  ", "bold"),
        f"{format_count(recent.rate(requests))} requests/s   ",
        f"{format_count(recent.rate('dynamo_frontend_output_tokens_total'))} tokens/s   ",
        f"{now.value('dynamo_frontend_inflight_requests'):.0f} open   ",
        f"{window.value(requests, status='success'):.0f} answered   ",
        f"{window.value(requests, status='error'):.0f} failed",
    )
    table = Table("", box=None, pad_edge=False)
    for name in ("p50", "p90", "p99"):
        table.add_column(name, justify="right", min_width=7)
    for latency, histogram in _LATENCIES.items():
        quantiles = [window.quantile(histogram, fraction) for fraction in (0.5, 0.9, 0.99)]
        table.add_row(latency, *map(format_duration, quantiles))
    return Group(summary, table)


def _worker_tables(
    workers: Sequence[ProcessMetrics], models: Sequence[str], width: int, ascii_only: bool
) -> Iterator[RenderableType]:
    """One for each model. A column of names would leave a narrow terminal no room for the rest."""
    tables = {"": workers}
    if len(models) > 1:
        tables = {f"Workers of {model}": workers_of(model, workers) for model in models}
        if unplaced := [worker for worker in workers if worker.member.model is None]:
            tables["Workers that have not named their model yet"] = unplaced
    for number, (title, listed) in enumerate(tables.items()):
        if title:
            yield Text(f"\n{title}" if number else title, "bold")
        yield _workers(listed, width, ascii_only)
        yield from _transports(listed)


def _transports(workers: Sequence[ProcessMetrics]) -> Iterator[Text]:
    users: defaultdict[str, list[str]] = defaultdict(list)
    for worker in workers:
        for transport in worker.now.label_values(TRANSPORT, "transport"):
            users[transport].append(worker.member.name)
    for transport, names in users.items():
        yield Text(f"Handoffs use {transport}: {', '.join(names)}")


def _workers(workers: Sequence[ProcessMetrics], width: int, ascii_only: bool) -> RenderableType:
    if not workers:
        return Text("No worker is running.", "bold red")
    rows = [_row(worker) for worker in workers]
    has_nodes = any(worker.member.node for worker in workers)
    names = [name for name in rows[0] if width >= _WIDE or name not in _WIDE_COLUMNS]
    names = [name for name in names if has_nodes or name != "NODE"]
    absent = _OPTIONAL_COLUMNS.keys() - _optional_columns(workers, width)
    names = [name for name in names if name not in absent]
    text_width = sum(max(len(name), *(len(row[name]) for row in rows)) for name in names)
    gap = 2 if width >= max(_WIDE, text_width + 2 * len(names)) else 1
    taken = text_width + gap * len(names)
    bar_width = min(max(width - taken + len("KV POOL") + gap, _MIN_BAR), _MAX_BAR)
    table = Table(box=None, pad_edge=False, padding=(0, gap, 0, 0))
    for name in names:
        table.add_column(
            name,
            justify="left" if name in _TEXT_COLUMNS else "right",
            no_wrap=True,
            overflow="crop",
        )
    for worker, row in zip(workers, rows, strict=True):
        cells = {name: Text(text) for name, text in row.items()}
        cells["STATE"].stylize(_STATE_COLOURS.get(worker.member.state, "yellow"))
        cells["KV POOL"] = _bar(worker.now, bar_width, ascii_only)
        table.add_row(*(cells[name] for name in names))
    return table


def _row(worker: ProcessMetrics) -> dict[str, str]:
    member, now, recent, window = worker.member, worker.now, worker.recent, worker.window
    blocks, prompt = _blocks(now), "baton_prompt_tokens_total"
    states = ("waiting", "transferring", "running")
    loads = format_count(recent.rate(_HOST_COPIES, direction="loaded"))
    measured = {
        "REQUESTS": "/".join(f"{now.value('baton_requests', state=state):.0f}" for state in states),
        "KV POOL": "",
        "USED": format_share(blocks["active"] + blocks["leased"], sum(blocks.values())),
        "HITS": format_share(window.value(prompt, source="cached"), window.value(prompt)),
        "HOST": format_share(now.value(_HOST_BLOCKS, state="cached"), now.value(_HOST_BLOCKS)),
        "LOAD/S": loads if _HOST_COPIES in now.series else ABSENT,
        "IN/S": format_count(recent.rate(prompt, source="computed")),
        "OUT/S": format_count(recent.rate("baton_generated_tokens_total")),
        "DRAFTS": format_share(window.value(_DRAFTS, outcome="accepted"), window.value(_DRAFTS)),
        "TRANSFER": format_speed(recent.rate("baton_kv_transfer_bytes_total")),
        "QUEUE": format_duration(window.mean("baton_queue_time_seconds")),
        "STEP": format_duration(window.mean("baton_step_time_seconds")),
        "PULL": format_duration(window.mean("baton_kv_transfer_seconds")),
    }
    if "baton_requests" not in now.series:
        measured = dict.fromkeys(measured, ABSENT)
    place = {"WORKER": member.name, "NODE": member.node or ABSENT}
    return place | {"ROLE": member.role, "STATE": member.state} | measured


def _optional_columns(workers: Sequence[ProcessMetrics], width: int) -> list[str]:
    return [
        name
        for name, (series, _) in _OPTIONAL_COLUMNS.items()
        if any(series in worker.now.series for worker in workers)
        and (width >= _WIDE or name not in _WIDE_COLUMNS)
    ]


def _blocks(now: Scrape) -> dict[str, float]:
    return {state: now.value("baton_kv_blocks", state=state) for state in _CELLS}


def _bar(now: Scrape, width: int, ascii_only: bool) -> Text:
    cells = bar_cells(_blocks(now), width).items()
    return Text.assemble(*(_cell(state, ascii_only, count) for state, count in cells))


def _cell(state: str, ascii_only: bool, count: int = 1) -> Text:
    cell, plain_cell, colour = _CELLS[state]
    return Text((plain_cell if ascii_only else cell) * count, colour)


def _legend(ascii_only: bool, optional_columns: Sequence[str]) -> RenderableType:
    pool = Text("  ").join(Text.assemble(_cell(state, ascii_only), f" {state}") for state in _CELLS)
    return Group(
        Text.assemble(pool, ("   REQUESTS: waiting/transferring/running", "dim")),
        Text(
            "IN/S: prompt tokens/s computed   OUT/S: tokens/s generated   HITS: cache hits", "dim"
        ),
        *(Text(f"{name}: {_OPTIONAL_COLUMNS[name][1]}", "dim") for name in optional_columns),
    )
