"""A verification as text: its table, and what the table does not show. Pure."""

from collections import Counter
from collections.abc import Iterator

from baton.bench.report.table import align_columns
from baton.bench.verify.verification import PASSES, Pass, Verification

_NOTHING = "-"
_ERRORS_SHOWN = 3
# A chat template alone can put a block or two of each prompt in the cache.
_COLD_SHARE = 0.25
_WARM_SHARE = 0.5


def render(result: Verification) -> str:
    columns = [_cells(each) for each in result.passes.values()]
    rows = [[result.name, *result.passes]]
    rows += [[label, *(column[label] for column in columns)] for label in columns[0]]
    return "\n".join([*align_columns(rows), "", *result.notes]).rstrip()


def problem(result: Verification) -> str | None:
    """Why the server has not passed, in a line."""
    if result.failure or result.agrees:
        return result.failure
    counts = (
        f"{name}, {count} with {verdict}" if verdict != "failed" else f"{name}, {count} failed"
        for name, each in result.passes.items()
        if each.comparison
        for verdict, count in Counter(it.verdict for it in each.comparison.differences).items()
    )
    return f"not every answer was shown to be the same: {'; '.join(counts)}"


def notes(result: Verification) -> Iterator[str]:
    if missing := [name for name in PASSES if name not in result.passes]:
        yield f"These passes did not finish: {', '.join(missing)}."
    answers = [answer for each in result.passes.values() for answer in each.answers]
    errors = Counter(answer.error for answer in answers if answer.error)
    for message, count in errors.most_common(_ERRORS_SHOWN):
        yield f"{count} failed: {message}"
    if len(errors) > _ERRORS_SHOWN:
        yield "Others failed in other ways, which --json lists."
    if count := sum(not answer.error and not answer.logprobs for answer in answers):
        yield f"{count} answers came without logprobs, so only their text could be compared."
    # Some servers give no logprob for the token that ends an answer.
    if count := sum(0 < len(it.logprobs) < (it.output_tokens or 0) - 1 for it in answers):
        yield f"{count} answers had fewer logprobs than tokens; only those given were compared."
    yield from _cache_notes(result)


def _cache_notes(result: Verification) -> Iterator[str]:
    if result.unsalted:
        yield f"The batch may have found its prompts cached, since {result.unsalted}."
    if all(each.cached_tokens is None for each in result.passes.values()):
        yield "The server reports no cached tokens, so nothing shows which passes were warm."
        return
    for name, each in result.passes.items():
        share = (each.cached_tokens or 0) / (each.input_tokens or 1)
        if name == "warm" and share < _WARM_SHARE:
            yield f"The pass `warm` found only {share:.0%} of its prompt tokens cached."
        elif name != "warm" and share > _COLD_SHARE:
            yield f"The pass `{name}` was not cold: {share:.0%} of its prompt tokens were cached."


def _cells(each: Pass) -> dict[str, str]:
    comparison, total = each.comparison, len(each.answers)
    return {
        "Requests at a time": _count(each.concurrency),
        "Requests failed": _count(sum(answer.error is not None for answer in each.answers)),
        "Prompt tokens": _count(each.input_tokens),
        "Prompt tokens cached": _count(each.cached_tokens),
        "Output tokens": _count(each.output_tokens),
        "Same text as alone": f"{comparison.same_text} of {total}" if comparison else _NOTHING,
        "Same logprobs too": f"{comparison.same_logprobs} of {total}" if comparison else _NOTHING,
    }


def _count(value: int | None) -> str:
    return _NOTHING if value is None else f"{value:,}"
