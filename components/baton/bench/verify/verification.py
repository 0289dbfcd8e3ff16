"""The three passes against one server, whose cache cannot be cleared from here."""

import functools
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from baton.bench.report.progress import Progress
from baton.bench.serving.client import RequestOptions, connect
from baton.bench.serving.targets import UrlTarget
from baton.bench.verify.answers import Answer
from baton.bench.verify.comparison import Comparison, compare
from baton.bench.verify.passes import run_pass
from baton.bench.verify.prompts import TextRequest
from baton.errors import BatonError

PASSES = ("alone", "warm", "batch")

_PROBE = TextRequest("Count from one to ten: one, two,", max_tokens=2)


class Pass(msgspec.Struct, frozen=True):
    concurrency: int
    # The sums of the server's own counts, or None if it gave none.
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    comparison: Comparison | None  # with the pass `alone`
    answers: list[Answer]


class Verification(msgspec.Struct):
    """It fills as the passes end, so it is of use after an interruption too."""

    name: str
    agrees: bool = False
    failure: str | None = None  # why the passes could not run
    unsalted: str | None = None  # why the passes had no `cache_salt` of their own
    passes: dict[str, Pass] = {}
    notes: list[str] = []
    details: dict[str, Any] = {}


async def verify(
    server: UrlTarget,
    requests: Sequence[TextRequest],
    batch_size: int,
    options: RequestOptions,
    result: Verification,
    progress: Progress,
) -> None:
    """Each later pass differs from the first in one way: its cache, or its batch."""
    async with connect(server.url, options) as client:
        model = server.model or await client.only_model()
    result.details.update(url=server.url, model=model)
    send = functools.partial(run_pass, server.url, model, options=options)
    [plain] = await send([_PROBE])
    if plain.error:
        raise BatonError(f"a trial request failed: {plain.error}")
    if "cache_salt" in options.extra_body:
        result.unsalted = "--extra-body overrules cache_salt"
    elif error := (await send([_PROBE], cache_salt=secrets.token_hex(8)))[0].error:
        result.unsalted = f"the server does not take cache_salt ({error})"
    first, second = (None if result.unsalted else secrets.token_hex(8) for _ in range(2))
    # The warm pass comes before the batch, whose blocks could evict those that it is to find.
    plan = zip(PASSES, (1, 1, batch_size), (first, first, second), strict=True)
    for name, concurrency, salt in plan:
        progress.show_phase(name)
        answers = await send(
            requests,
            concurrency=concurrency,
            cache_salt=salt,
            on_answer=lambda _: progress.advance(),
        )
        alone = result.passes.get("alone")
        result.passes[name] = Pass(
            concurrency,
            _total(answer.input_tokens for answer in answers),
            _total(answer.output_tokens for answer in answers),
            _total(answer.cached_tokens for answer in answers),
            compare(alone.answers, answers) if alone else None,
            answers,
        )
    result.agrees = all(
        each.comparison.agrees for each in result.passes.values() if each.comparison
    )


def _total(counts: Iterable[int | None]) -> int | None:
    given = [count for count in counts if count is not None]
    return sum(given) if given else None
