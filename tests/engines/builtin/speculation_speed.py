"""Measures what `--speculative-tokens` gains on copied text, and what it costs on fresh text.

    python -m tests.engines.builtin.speculation_speed [--model M] [--device D]

An engine with drafts and one without take turns, and each figure is the median of its rounds.
"""

import argparse
import asyncio
import statistics
import time

from baton.api.prompt_encoder import PromptEncoder
from baton.contract import ChildProcessClient, Sampling
from baton.runtime.hub import model_folder
from tests.support.engines import GREEDY, BuiltinKit, answer, outcome, request, running, until_idle

PASSAGE = """\
The ferry leaves the north pier at a quarter past seven, unless fog has closed the channel. Foot \
passengers board first, and bicycles follow once the ramp is clear. The crossing takes fifty \
minutes in calm weather. On the island a bus meets every boat and runs past the lighthouse, the \
school and the old salt works, before it turns round at the chapel. Tickets are sold on board, and \
children under five travel free. In winter the last boat returns at four, so walkers should leave \
the cliff path by three."""
CODE = """\
def summarize(orders, tax_rate):
    total = 0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        price = order.quantity * order.unit_price
        total += price
        if largest is None or price > largest:
            largest = price
    tax = round(total * tax_rate, 2)
    return {"net": total, "tax": tax, "gross": total + tax, "largest": largest}"""
TOPICS = ["a fox", "a storm", "an old map", "a violin", "a bakery", "a comet", "a bridge", "a key"]


def workloads(encoder):
    def chat(text, start=""):
        prompt = encoder.encode_chat([{"role": "user", "content": text}], None)
        return prompt + tuple(encoder.tokenizer.encode(start, add_special_tokens=False).ids)

    def stories(count):
        prompts = [chat(f"Tell a story about {TOPICS[n % len(TOPICS)]}.") for n in range(count)]
        return [(prompt, 128, Sampling(seed=seed)) for seed, prompt in enumerate(prompts)]

    copy = chat(f"Repeat this text word for word.\n\n{PASSAGE}", "The ferry")
    edit = chat(
        f"Rename `total` to `net` in this function.\n\n```python\n{CODE}\n```",
        "```python\ndef summarize(orders, tax_rate):\n    net",
    )
    return {
        "copy, 1 stream": [(copy, 100, GREEDY)],
        "edit, 1 stream": [(edit, 96, GREEDY)],
        "fresh text, 1 stream": stories(1),
        "fresh text, 64 streams": stories(64),
    }


async def timed(engine, workload):
    """Tokens a second, and the answers. After the first round the prompts are in the cache."""
    started = time.perf_counter()
    responses = await asyncio.gather(*(answer(engine, request(*each)) for each in workload))
    seconds = time.perf_counter() - started
    await until_idle(engine)
    return sum(length for _, length, _ in workload) / seconds, list(map(outcome, responses))


async def main(arguments):
    folder = model_folder(arguments.model)
    kit = BuiltinKit(folder, device=arguments.device, num_blocks=512, max_batch_size=64)
    async with (
        running(kit.spec(), ChildProcessClient) as plain,
        running(
            kit.spec(speculative_tokens=arguments.speculative_tokens), ChildProcessClient
        ) as drafting,
    ):
        print(f"{arguments.model} on {plain.info.device}")
        for name, workload in workloads(PromptEncoder(folder, folder, None)).items():
            before, rounds = drafting.load.speculative_tokens, []
            for _ in range(arguments.rounds):
                (slow, expected), (fast, actual) = [
                    await timed(e, workload) for e in (plain, drafting)
                ]
                assert actual == expected
                rounds.append((slow, fast, fast / slow))
            slow, fast, ratio = map(statistics.median, zip(*rounds, strict=True))
            drafts = {
                kind: (count - before.get(kind, 0)) // arguments.rounds
                for kind, count in drafting.load.speculative_tokens.items()
            }
            print(f"{name}: {slow:,.1f} and {fast:,.1f} tokens/s, {ratio:.2f} times; {drafts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--speculative-tokens", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    asyncio.run(main(parser.parse_args()))
