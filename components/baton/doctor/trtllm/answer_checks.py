"""The checks of what the engine answers, unsplit and split."""

import random
from collections.abc import Sequence

from baton.doctor.findings import Finding, ok
from baton.doctor.trtllm.deployment import Deployment
from baton.doctor.trtllm.waiting import CheckFailed
from baton.top.scrape import Scrape

ANSWER_TOKENS = 12

_WORDS = "red sun cat map box tea car sky pen dog ice key bus hat sea oil egg net cup bed"
_CYCLE_WORDS = 12
_PROMPT_WORDS = 400  # over one block of any size, and within the context even at a token a byte
_COMPARED_PROMPTS = 4
_ROUNDING_FIX = "rounding is unlikely to explain that; report it, and try a stronger --model"


def prompt_of(name: str, words: int = _PROMPT_WORDS) -> str:
    """A cycle of words, which shares no block with the prompt of another name.

    A model continues it by a margin that rounding seldom upsets, but only with the right KV cache.
    """
    cycle = random.Random(name).sample(_WORDS.split(), _CYCLE_WORDS)
    return " ".join(cycle[index % _CYCLE_WORDS] for index in range(words))


async def greedy_answers(deployment: Deployment) -> list[str]:
    prompts = [prompt_of(f"compared {index}") for index in range(_COMPARED_PROMPTS)]
    return [await deployment.complete(prompt, ANSWER_TOKENS) for prompt in prompts]


async def check_unsplit(deployment: Deployment, reference: list[str]) -> Finding:
    """Adds its greedy answers to `reference`, for the later checks."""
    answers = await greedy_answers(deployment)
    # Sampling has kernels of its own.
    await deployment.complete(prompt_of("sampled"), ANSWER_TOKENS, temperature=1, top_p=0.9)
    reference += answers
    return ok("unsplit", f"one worker gave {len(answers)} greedy answers and a sampled one")


async def check_handoff(deployment: Deployment, reference: Sequence[str]) -> Finding:
    before = await deployment.metrics("decode")
    answers = await greedy_answers(deployment)
    growth = await deployment.metrics("decode") - before
    require_transfers(deployment, growth, len(answers))
    tokens = growth.value("baton_prompt_tokens_total", source="transferred")
    text = f"decode pulled all {tokens:.0f} tokens of {len(answers)} prompts"
    return ok("handoff", f"{text}; {_compare(answers, reference)}")


async def check_two_ranks(deployment: Deployment, reference: Sequence[str], flag: str) -> Finding:
    agreement = _compare(await greedy_answers(deployment), reference)
    return ok("two-ranks", f"a worker serves with --{flag} 2; {agreement}")


def require_transfers(deployment: Deployment, growth: Scrape, count: int) -> None:
    """`growth` is that of decode's metrics over `count` requests."""
    pulled = growth.value("baton_kv_transfers_total", outcome="ok")
    if pulled < count or growth.value("baton_prompt_tokens_total", source="computed"):
        cause = deployment.logged("The KV transfer of", "Computing prompts")
        raise CheckFailed(
            f"decode pulled {pulled:.0f} of {count} KV caches, and computed the rest itself"
            + (f" ({cause})" if cause else "")
        )


def _compare(answers: Sequence[str], reference: Sequence[str]) -> str:
    """Rounding may change the odd answer. A wrong KV cache changes them all."""
    pairs = list(zip(answers, reference, strict=True))
    different = [(answer, expected) for answer, expected in pairs if answer != expected]
    if not different:
        return "the answers equal the unsplit ones"
    text = f"{len(different)} of {len(pairs)} answers differ from the unsplit ones"
    if len(different) > len(pairs) / 2:
        answer, expected = different[0]
        raise CheckFailed(f"{text}, as in {answer!r} for {expected!r}", _ROUNDING_FIX)
    return f"{text}, which rounding can cause"
