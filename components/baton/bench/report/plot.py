"""Runs side by side, as a picture. Needs the `plot` extra."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from baton.bench.report.files import writing
from baton.bench.report.outcome import Outcome
from baton.bench.report.summary import LatencyLimits, RunReport
from baton.bench.report.table import format_number

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_PERCENTILES = (10, 50, 90, 99, 99.9)
_MIN_MS = 0.01  # two chunks can come in one read, and a log scale has no zero


@contextlib.contextmanager
def saved_figure(path: Path, title: str) -> Iterator[Figure]:
    """A figure in Baton's style, which is saved at the end."""
    style = {
        "text.parse_math": False,  # a name may hold a dollar sign
        "axes.prop_cycle": f"cycler(color={list(_COLOURS)})",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "grid.alpha": 0.3,
    }
    with matplotlib.rc_context(style), writing(path):  # type: ignore[arg-type]
        figure = Figure((11, 7.5), dpi=120, layout="constrained")
        yield figure
        figure.suptitle(title)
        figure.savefig(path)


def write_plot(path: Path, title: str, reports: Sequence[RunReport], limits: LatencyLimits) -> None:
    with saved_figure(path, title) as figure:
        first, between, progress, rates = figure.subplots(2, 2).flat
        _draw_tail(first, "Time to first token", reports, lambda outcome: [outcome.ttft])
        _draw_tail(between, "Time between tokens", reports, lambda outcome: outcome.itls)
        _draw_limit(first, limits.ttft_ms, "limit")
        _draw_limit(between, limits.itl_ms, "limit on a request's mean")
        _draw_progress(progress, reports)
        _draw_rates(rates, reports)


def _completed(report: RunReport) -> list[Outcome]:
    return [outcome for outcome in report.outcomes if outcome.error is None]


def _tail_scale(percentiles: Sequence[float] | np.ndarray) -> np.ndarray:
    """Positions on an axis on which p90, p99 and p99.9 are equally far apart."""
    return np.asarray(-np.log10(1 - np.asarray(percentiles) / 100))


def _draw_tail(
    axes: Axes, title: str, reports: Sequence[RunReport], times: Callable[[Outcome], list[float]]
) -> None:
    for report in reports:
        values = [max(t * 1e3, _MIN_MS) for outcome in _completed(report) for t in times(outcome)]
        highest = 99.9 if len(values) >= 1000 else 99
        percentiles = 100 - np.geomspace(100 - _PERCENTILES[0], 100 - highest, 200)
        curve = np.percentile(values, percentiles) if values else percentiles * np.nan
        axes.plot(_tail_scale(percentiles), curve, linewidth=2)
    right = axes.get_xlim()[1]
    axes.set_xticks(_tail_scale(_PERCENTILES), [f"p{percentile:g}" for percentile in _PERCENTILES])
    axes.set(title=title, xlabel="percentile", ylabel="ms", xlim=(0, max(right, 2)))
    low, high = axes.dataLim.intervaly
    if 0 < 10 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.update_datalim([(0, 0)])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.grid()


def _draw_limit(axes: Axes, limit: float | None, label: str) -> None:
    if limit is not None:
        axes.legend([axes.axhline(limit, color="grey", linestyle="--")], [label], frameon=False)
    axes.autoscale_view(scalex=False)


def _draw_progress(axes: Axes, reports: Sequence[RunReport]) -> None:
    lines = []
    for report in reports:
        chunks = sorted(chunk for outcome in _completed(report) for chunk in outcome.chunks)
        times, tokens = np.array([(0.0, 0), *chunks]).T
        lines += axes.step(times, tokens.cumsum(), where="post", linewidth=2)
    axes.set(title="Output so far", xlabel="seconds", ylabel="tokens", xlim=0, ylim=0)
    axes.legend(lines, [report.name for report in reports], frameon=False)
    axes.grid()


def _draw_rates(axes: Axes, reports: Sequence[RunReport]) -> None:
    rows = range(len(reports))
    colours = [f"C{row}" for row in rows]
    totals = [report.summary.requests_per_second for report in reports]
    good = [report.summary.good_requests_per_second for report in reports]
    labels = list(map(format_number, totals))
    has_limits = any(rate is not None for rate in good)
    bars = axes.barh(rows, totals, 0.5, color=colours, alpha=0.3 if has_limits else 1)
    if has_limits:
        axes.barh(rows, [rate or 0 for rate in good], 0.5, color=colours)
        labels = [
            f"{format_number(rate)} of {label}" for rate, label in zip(good, labels, strict=True)
        ]
    axes.bar_label(bars, labels, padding=4)
    axes.set_yticks(rows, [report.name for report in reports])
    axes.margins(x=0.3)
    title = "Goodput (dark) and throughput" if has_limits else "Throughput"
    axes.set(title=title, xlabel="requests/s", ylim=(len(reports) - 0.25, -0.75))
