"""Measures what a costly request does to others: `python -m tests.engines.builtin.costly_requests`.

Arguments choose cases by name. A case keeps its request on the engine, and sends it again whenever
it ends, while a plain and an ordinary guided request take turns beside it. Each case is compared
with turns alone just before it.
"""

import asyncio
import json
import statistics
import sys
import time

from msgspec.structs import replace

from baton.concurrency import is_done_within
from baton.contract import ChildProcessClient, Guide, Sampling, assemble
from tests.support.engines import GREEDY, BuiltinKit, answer, outcome, request, running, until_idle
from tests.support.graphs import SMOL

ROUNDS = 4
LIMIT_SECONDS = 30  # for all the turns beside one case
PROMPT = tuple(range(1000, 1016))


def schema(**keywords):
    return Guide("json", json.dumps({"type": "object"} | keywords, separators=(",", ":")))


def optional_properties(count):
    return schema(properties={f"{index:x}": {} for index in range(count)})


ORDINARY = schema(properties={"story": {"type": "string", "minLength": 200}}, required=["story"])
AMBIGUOUS = Guide("grammar", 'start: e\ne: e e | e e e | /[a-z]/ | " "')
CASES = {
    "properties": Sampling(guide=optional_properties(9000), n=128),
    "fewer-properties": Sampling(guide=optional_properties(450), n=128),
    "repeats": Sampling(guide=Guide("regex", "(((a{1000}){1000}){1000})")),
    "ambiguous": Sampling(guide=AMBIGUOUS),
    "ambiguous-128": Sampling(guide=AMBIGUOUS, n=128),
    "nullable": Sampling(guide=Guide("grammar", 'start: "x" ' + "a " * 60000 + '\na: "a"?')),
    "bans": Sampling(banned_sequences=tuple((token, token) for token in range(2048))),
    "allowed": Sampling(allowed_token_ids=tuple(range(49152)), logprobs=20),
    "biased": Sampling(logit_bias=tuple((token, token % 3) for token in range(49152))),
}


async def turns(engine):
    """The times of a plain and of a guided request of 16 tokens."""
    plain, guided = [], []
    for _ in range(ROUNDS):
        for times, sampling in ((plain, GREEDY), (guided, replace(GREEDY, guide=ORDINARY))):
            started = time.perf_counter()
            outcome(await answer(engine, request(PROMPT, 16, sampling)))
            times.append(time.perf_counter() - started)
    return plain, guided


async def keep_sending(engine, sampling, endings):
    while True:
        stream = engine.submit(request(PROMPT, 200, replace(sampling, seed=0)))
        try:
            response = await assemble(stream)
        finally:
            stream.abort()
        endings.add(response.failure.message[:70] if response.failure else response.reason)


def compared(alone, beside):
    usual = statistics.median(alone)
    ratios = f"{statistics.median(beside) / usual:.2f}x, at worst {max(beside) / usual:.2f}x"
    return f"{usual:.2f} s alone, {ratios}"


async def main(names):
    async with running(BuiltinKit(SMOL, num_blocks=1024).spec(), ChildProcessClient) as engine:
        await turns(engine)
        for name in names:
            alone, endings = await turns(engine), set()
            costly = asyncio.create_task(keep_sending(engine, CASES[name], endings))
            beside = asyncio.create_task(turns(engine))
            in_time = await is_done_within(beside, LIMIT_SECONDS)
            costly.cancel()
            plain, guided = map(compared, alone, await beside)
            await until_idle(engine)
            result = f"plain {plain}; guided {guided}" if in_time else f"over {LIMIT_SECONDS} s"
            print(f"{name}: {result}; {endings or 'waits'}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or CASES))
