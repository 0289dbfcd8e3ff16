"""Measures how much of a core a gateway needs to keep up with a GPU.

    python -m tests.gateways.relay_cost [STREAMS [MILLISECONDS_A_STEP]]

A server in the frontend's place sends one chunk on every stream at each step, as a decode worker's
batch does. No model runs, so the figure holds for any rate that a card can reach.
"""

import asyncio
import sys
import tempfile
import time

import psutil
import uvloop

from baton.runtime.addresses import free_port
from tests.support.gateways import running_gateway

STEPS = 500
BODY = b'{"model": "m", "prompt": [1], "stream": true, "skip_special_tokens": true}'
REQUEST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(BODY)
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENT = (
    b'data: {"id":"cmpl-7c77ed74-cd07-458b-84e4-8d00c61c94b7","choices":[{"text":" word",'
    b'"index":0}],"created":1798765285,"model":"m","object":"text_completion","usage":null}\n\n'
)


class Client(asyncio.Protocol):
    chunks = 0  # of all clients

    def connection_made(self, transport):
        transport.write(REQUEST + BODY)

    def data_received(self, data):
        Client.chunks += data.count(b"data: ")


async def measure(gateway, port, streams, step_seconds):
    loop, writers = asyncio.get_running_loop(), []

    async def begin(reader, writer):
        await reader.readuntil(BODY)
        writer.write(HEAD)
        writers.append(writer)

    await asyncio.start_server(begin, "127.0.0.1", port, backlog=streams)
    for _ in range(streams):
        await loop.create_connection(Client, "127.0.0.1", gateway.port)
    while len(writers) < streams:
        await asyncio.sleep(0.01)
    process = psutil.Process(gateway.process.pid)
    busy, start = -sum(process.cpu_times()[:2]), time.monotonic()
    for step in range(1, STEPS + 1):
        for writer in writers:
            writer.write(b"%x\r\n%b\r\n" % (len(EVENT), EVENT))
        await asyncio.sleep(start + step * step_seconds - time.monotonic())
    while Client.chunks < STEPS * streams:
        await asyncio.sleep(0.001)
    busy, seconds = busy + sum(process.cpu_times()[:2]), time.monotonic() - start
    print(
        f"{Client.chunks / seconds:,.0f} chunks/s of {streams / step_seconds:,.0f} offered: "
        f"{busy / seconds:.0%} of a core, {busy / Client.chunks * 1e6:.0f} µs a chunk"
    )


def main(streams=256, step_ms=20):
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_gateway(folder, [f"http://127.0.0.1:{port}"], "--open", key=None) as gateway,
    ):
        uvloop.run(measure(gateway, port, int(streams), float(step_ms) / 1000))


if __name__ == "__main__":
    main(*sys.argv[1:])
