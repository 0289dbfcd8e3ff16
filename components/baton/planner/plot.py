"""The simulated layouts as a picture. Needs the `plot` extra."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from baton.bench.report.plot import saved_figure
from baton.bench.report.table import format_number
from baton.planner.report import best_by_kind
from baton.planner.result import Result

_STYLES = {"fixed": ("C0", "-"), "balancer": ("C1", "-"), "unsplit": ("C2", "--")}


def write_plot(path: Path, title: str, results: Sequence[Result]) -> None:
    best_results = best_by_kind(results)
    with saved_figure(path, title) as figure:
        axes = figure.subplot_mosaic([["ratios", "shares"], ["ratios", "moves"]])
        axes["moves"].sharex(axes["shares"])
        _draw_ratios(axes["ratios"], results, best_results)
        _draw_shares(axes["shares"], best_results)
        _draw_moves(axes["moves"], best_results)
        for panel in axes.values():
            panel.grid()
        figure.legend(loc="outside lower center", frameon=False)


def _draw_ratios(axes: Axes, results: Sequence[Result], best_results: Mapping[str, Result]) -> None:
    fixed = [result for result in results if result.layout.kind == "fixed"]
    fixed = [each for each in fixed if each.layout.sizes == best_results["fixed"].layout.sizes]
    counts = [result.layout.prefill for result in fixed]
    for kind, result in best_results.items():
        colour, dashes = _STYLES[kind]
        label = f"{result.layout.name}: {format_number(result.good_requests_per_second)} requests/s"
        if kind == "fixed":
            label = f"fixed ratios, at best {label}"
            rates = [other.good_requests_per_second for other in fixed]
            axes.plot(counts, rates, "o-", color=colour, markersize=4, label=label)
        else:
            axes.axhline(result.good_requests_per_second, c=colour, ls=dashes, lw=2, label=label)
    highest = max(result.good_requests_per_second for result in results)
    axes.set(title="Simulated goodput", xlabel="prefill workers", ylabel="requests/s")
    axes.set_ylim(0, highest * 1.08 or 1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_shares(axes: Axes, best_results: Mapping[str, Result]) -> None:
    for kind, result in reversed(list(best_results.items())):
        colour, dashes = _STYLES[kind]
        points = result.good_share_over_time
        axes.plot([x for x, _ in points], [y for _, y in points], c=colour, ls=dashes, lw=2)
    axes.set(title="Simulated requests within the limits", xlabel="arrival, s", ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(0, axes.get_xlim()[1])


def _draw_moves(axes: Axes, best_results: Mapping[str, Result]) -> None:
    for kind, result in best_results.items():
        layout = result.layout
        if kind != "unsplit":
            times = [0, *(move.seconds for move in result.moves), result.seconds]
            counts = [layout.prefill, *(move.prefill for move in result.moves)]
            axes.step(times, [*counts, counts[-1]], where="post", c=_STYLES[kind][0], lw=2)
    layouts = [result.layout for result in best_results.values()]
    axes.set_ylim(0, max(layout.prefill + layout.decode for layout in layouts))
    axes.set(title="Simulated prefill workers", xlabel="seconds")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
