"""The layouts side by side, and which to take. Pure."""

from collections.abc import Sequence

from baton.bench.report.summary import Spread
from baton.bench.report.table import aligned, figure
from baton.planner.result import Result
from baton.planner.sweep import best

_WORTH_A_CHANGE = 1.02  # a smaller gain does not pay for a layout with more parts
_ENOUGH = 0.9
_HEADINGS = (
    ("Simulated", "Goodput,", "Within", "First token, ms", "Between tokens, ms", "Pause, ms"),
    ("", "requests/s", "limits", "p50 / p99", "p50 / p99", "p99"),
)


def best_of_each(results: Sequence[Result]) -> dict[str, Result]:
    """By kind, the simplest first."""
    kinds = dict.fromkeys(each.layout.kind for each in results)
    return {kind: best(each for each in results if each.layout.kind == kind) for kind in kinds}


def recommended(results: Sequence[Result]) -> Result:
    finalists = best_of_each(results).values()
    most = max(each.good_requests_per_second for each in finalists)
    return next(
        each for each in finalists if each.good_requests_per_second * _WORTH_A_CHANGE >= most
    )


def render(results: Sequence[Result]) -> str:
    rows = [*_HEADINGS, *map(_row, results)]
    return "\n".join([*map(str.rstrip, aligned(rows)), "", *_verdict(results)])


def _row(result: Result) -> tuple[str, ...]:
    return (
        result.layout.name,
        figure(result.good_requests_per_second),
        f"{result.good_share:.1%}",
        _middle_and_tail(result.ttft_ms),
        _middle_and_tail(result.request_itl_ms),
        figure(result.pause_ms.p99 if result.pause_ms else None),
    )


def _middle_and_tail(spread: Spread | None) -> str:
    return f"{figure(spread.p50)} / {figure(spread.p99)}" if spread else figure(None)


def _verdict(results: Sequence[Result]) -> list[str]:
    finalists, choice = best_of_each(results), recommended(results)
    lines = []
    if balancer := finalists.get("balancer"):
        fixed, unsplit = (_against(balancer, finalists[kind]) for kind in ("fixed", "unsplit"))
        count = len(balancer.moves)
        lines.append(
            f"In simulation the balancer makes {count} move{'s' * (count != 1)}. Its goodput is "
            f"{fixed} the best fixed ratio's, and {unsplit} the best unsplit layout's."
        )
    if not choice.good_share:
        return [*lines, "In simulation no request meets the limits. Loosen them, or add GPUs."]
    lines.append(f"Recommended, by simulation: {choice.layout.name}.")
    if choice.good_share < _ENOUGH:
        lines.append(
            f"Even so only {choice.good_share:.0%} of requests meet the limits; try more GPUs."
        )
    return lines


def _against(result: Result, other: Result) -> str:
    if not other.good_requests_per_second:
        return "above" if result.good_requests_per_second else "0, like"
    return f"{result.good_requests_per_second / other.good_requests_per_second:.2f} times"
