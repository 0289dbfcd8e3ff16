"""Measures what the gateway costs: `python -m tests.gateways.cost [MODEL]`.

Without a model it serves a tiny random one, whose fast tokens are the gateway's worst case. The
ways in take turns, in a new order each round, so that other load on the host falls on all alike.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop

from tests.support.gateways import running_gateway
from tests.support.graphs import running_graph, split
from tests.support.tiny_models import save_tiny_model

SECONDS = 20  # for each of the three measurements
PROMPT = "Once upon a time"


def ways_in(graph, gateway):
    """Each gives the URL and body of a stream of that many tokens."""

    def completions(url):
        fixed = {"model": graph.model, "prompt": PROMPT, "temperature": 0, "ignore_eos": True}
        return lambda n: (f"{url}/v1/completions", fixed | {"max_tokens": n, "stream": True})

    def triton(n):
        body = {"text_input": PROMPT, "max_tokens": n, "end_id": -1, "stream": True}
        return f"{gateway.url}/v2/models/ensemble/generate_stream", body

    urls = {"frontend": graph.bare_url, "Open /v1": graph.url, "Guarded /v1": gateway.url}
    return {name: completions(url) for name, url in urls.items()} | {"Triton": triton}


async def first_token_ms(session, way, tokens=1):
    url, body = way(tokens)
    start = time.perf_counter()
    async with session.post(url, json=body, raise_for_status=True) as reply:
        await reply.content.readany()
        waited = time.perf_counter() - start
        async for _ in reply.content.iter_any():
            pass
    return waited * 1000


async def tokens_per_second(session, way, streams, tokens):
    start = time.perf_counter()
    await asyncio.gather(*(first_token_ms(session, way, tokens) for _ in range(streams)))
    return streams * tokens / (time.perf_counter() - start)


async def compare(title, ways, measure, difference, unit):
    for way in ways.values():
        await measure(way)
    rounds, end = [], time.monotonic() + SECONDS
    while time.monotonic() < end or len(rounds) < 2:
        order = random.sample(list(ways), len(ways))
        rounds.append({name: await measure(ways[name]) for name in order})
    direct = statistics.median(each["frontend"] for each in rounds)
    print(f"{title}, {len(rounds)} rounds: frontend {direct:.1f}", flush=True)
    for name in list(ways)[1:]:
        changes = [difference(each[name], each["frontend"]) for each in rounds]
        low, middle, high = statistics.quantiles(changes)
        print(f"  {name}: {middle:+.2f} {unit} (quartiles {low:+.2f}, {high:+.2f})", flush=True)


async def report(graph, gateway, tokens):
    ways = ways_in(graph, gateway)
    async with aiohttp.ClientSession(headers=gateway.headers) as session:
        await compare(
            "First token, ms", ways, lambda way: first_token_ms(session, way), float.__sub__, "ms"
        )
        for streams in (1, 16):
            await compare(
                f"Tokens/s, {streams} at once",
                ways,
                lambda way, streams=streams: tokens_per_second(session, way, streams, tokens),
                lambda through, direct: 100 * (through / direct - 1),
                "%",
            )
    print(f"Resident: {psutil.Process(gateway.process.pid).memory_info().rss / 2**20:.0f} MiB")


def main(model=None):
    with tempfile.TemporaryDirectory() as folder:
        tokens = 16 if model else 128
        with (
            running_graph(folder, model or save_tiny_model(Path(folder, "tiny")), split()) as graph,
            running_gateway(Path(folder, "gateway"), [graph.bare_url]) as gateway,
        ):
            uvloop.run(report(graph, gateway, tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
