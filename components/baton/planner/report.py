"""The layouts side by side, and which to take. Pure."""

from collections.abc import Sequence

from baton.bench.report.summary import Distribution
from baton.bench.report.table import align_columns, format_number
from baton.planner.result import Result
from baton.planner.sweep import best

_MIN_GAIN = 1.02  # a smaller gain does not pay for a layout with more parts
_ENOUGH_GOOD_SHARE = 0.9
_HEADINGS = (
    ("Simulated", "Goodput,", "Within", "First token, ms", "Between tokens, ms", "Pause, ms"),
    ("", "requests/s", "limits", "p50 / p99", "p50 / p99", "p99"),
)


def best_by_kind(results: Sequence[Result]) -> dict[str, Result]:
    """The best result of each kind of layout, the simplest kind first."""
    kinds = dict.fromkeys(result.layout.kind for result in results)
    return {
        kind: best(result for result in results if result.layout.kind == kind) for kind in kinds
    }


def recommended(results: Sequence[Result]) -> Result:
    best_results = best_by_kind(results).values()
    best_goodput = max(result.good_requests_per_second for result in best_results)
    return next(
        result
        for result in best_results
        if result.good_requests_per_second * _MIN_GAIN >= best_goodput
    )


def render(results: Sequence[Result]) -> str:
    """With several sizes, only the best of each kind at each size gets a row."""
    shown, note = results, []
    if _has_several_sizes(results):
        families: dict[object, list[Result]] = {}
        for result in results:
            families.setdefault((result.layout.kind, result.layout.sizes), []).append(result)
        shown = [best(family) for family in families.values()]
        note = [f"Each row is the best of its sizes. --json has all {len(results)} layouts."]
    table = map(str.rstrip, align_columns([*_HEADINGS, *map(_row, shown)]))
    return "\n".join([*table, "", *note, *_recommendation(results)])


def collectives_note(microseconds: float, gigabytes_per_second: float) -> str:
    return f"Collectives are modelled, at {microseconds:g} us and {gigabytes_per_second:g} GB/s."


def _has_several_sizes(results: Sequence[Result]) -> bool:
    return len({result.layout.sizes for result in results}) > 1


def _row(result: Result) -> tuple[str, ...]:
    return (
        result.layout.name,
        format_number(result.good_requests_per_second),
        f"{result.good_share:.1%}",
        _p50_and_p99(result.ttft_ms),
        _p50_and_p99(result.request_itl_ms),
        format_number(result.pause_ms.p99 if result.pause_ms else None),
    )


def _p50_and_p99(distribution: Distribution | None) -> str:
    if distribution is None:
        return format_number(None)
    return f"{format_number(distribution.p50)} / {format_number(distribution.p99)}"


def _recommendation(results: Sequence[Result]) -> list[str]:
    best_results, choice = best_by_kind(results), recommended(results)
    lines = []
    if balancer := best_results.get("balancer"):
        fixed = _goodput_ratio(balancer, best_results["fixed"])
        unsplit = _goodput_ratio(balancer, best_results["unsplit"])
        moves = "1 move" if len(balancer.moves) == 1 else f"{len(balancer.moves)} moves"
        lines.append(
            f"In simulation the balancer makes {moves}. Its goodput is "
            f"{fixed} the best fixed ratio's, and {unsplit} the best unsplit layout's."
        )
    if (ratio := best_results.get("fixed")) and _has_several_sizes(results):
        unsplit = _goodput_ratio(ratio, best_results["unsplit"])
        lines.append(f"The best fixed ratio's goodput is {unsplit} the best unsplit layout's.")
    if not choice.good_share:
        return [*lines, "In simulation no request meets the limits. Loosen them, or add GPUs."]
    lines.append(f"Recommended, by simulation: {choice.layout.name}.")
    if choice.good_share < _ENOUGH_GOOD_SHARE:
        lines.append(
            f"Even so only {choice.good_share:.0%} of requests meet the limits; try more GPUs."
        )
    return lines


def _goodput_ratio(result: Result, other: Result) -> str:
    if not other.good_requests_per_second:
        return "above" if result.good_requests_per_second else "0, like"
    return f"{result.good_requests_per_second / other.good_requests_per_second:.2f} times"
