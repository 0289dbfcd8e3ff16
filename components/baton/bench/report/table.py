"""Runs side by side, as text. Pure."""

import itertools
from collections.abc import Iterator, Sequence

from baton.bench.report.summary import Distribution, RunReport, Summary

_ERRORS_SHOWN = 3
_NOTHING = "-"
_WHOLE_RUN_ONLY = ("Duration, s", "Output tokens/s", "Input tokens/s", "Requests/s")


def render_table(reports: Sequence[RunReport]) -> str:
    rows = [["", *(report.name for report in reports)]]
    rows += _rows([report.summary for report in reports], indent="")
    for group in reports[0].groups:
        rows += [[], [f"Group: {group}"]]
        rows += _rows([report.groups[group] for report in reports], indent="  ")
    notes = [f"{report.name}: {note}" for report in reports for note in _notes(report)]
    return "\n".join(map(str.rstrip, [*align_columns(rows), "", *notes])).rstrip()


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return [
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) if row else ""
        for row in rows
    ]


def format_number(value: float | None) -> str:
    """At least three digits, and no exponent."""
    if not value:
        return _NOTHING if value is None else "0"
    for least, decimals in ((1000, 0), (10, 1), (1, 2)):
        if value >= least:
            return f"{value:,.{decimals}f}"
    return f"{value:,.3f}"


def _rows(summaries: Sequence[Summary], indent: str) -> Iterator[list[str]]:
    """A row that no run has a figure for is left out."""
    columns = [_cells(summary) for summary in summaries]
    for label in columns[0]:
        cells = [column[label] for column in columns]
        if any(cell != _NOTHING for cell in cells) and not (indent and label in _WHOLE_RUN_ONLY):
            yield [indent + label, *cells]


def _cells(summary: Summary) -> dict[str, str]:
    pause = summary.pause_ms
    return {
        "Requests completed": f"{summary.completed:,}",
        "Requests failed": f"{summary.failed:,}",
        "Duration, s": format_number(summary.seconds),
        "Output tokens/s": format_number(summary.output_tokens_per_second),
        "Input tokens/s": format_number(summary.input_tokens_per_second),
        "Requests/s": format_number(summary.requests_per_second),
        "Requests/s after first turns": format_number(summary.follow_ups_per_second),
        "Goodput, requests/s": format_number(summary.good_requests_per_second),
        "Requests within the limits": _share(summary.good_share, 1),
        **_percentiles("First token", summary.ttft_ms),
        **_percentiles("Between tokens", summary.itl_ms),
        "Longest pause, ms": format_number(pause.max if pause else None),
        **_percentiles("Whole request", summary.latency_ms),
        "Prompt tokens cached": _share(summary.cached_tokens, summary.input_tokens),
        "Prompt tokens reusable": _share(summary.reusable_tokens or None, summary.input_tokens),
    }


def _percentiles(label: str, distribution: Distribution | None) -> dict[str, str]:
    return {
        f"{label} {name}, ms": format_number(getattr(distribution, name) if distribution else None)
        for name in ("p50", "p90", "p99")
    }


def _share(part: float | None, whole: float) -> str:
    return _NOTHING if part is None or not whole else f"{part / whole:.1%}"


def _notes(report: RunReport) -> Iterator[str]:
    errors = list(report.summary.errors.items())
    for message, count in errors[:_ERRORS_SHOWN]:
        yield f"{count} failed: {message}"
    if others := sum(count for _, count in errors[_ERRORS_SHOWN:]):
        yield f"{others} failed in other ways, which --json lists"
    yield from report.notes
