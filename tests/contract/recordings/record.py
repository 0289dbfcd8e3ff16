"""Record a session of the built-in engine, for the replay tests.

    python -m tests.contract.recordings.record NAME

A recording pins the wire format, so keep the old ones for as long as their version is read.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from baton.contract import Guide, Sampling, assemble
from baton.contract.codec import encode_framed
from tests.support.engines import BuiltinKit, request, running, watch_batches
from tests.support.tiny_models import save_tiny_model

REQUESTS = {
    "length": request(range(3, 50), 6),
    "choices": request(range(9, 20), 4, Sampling(seed=1, n=2, logprobs=1)),
    "stop": request([5], 9, Sampling(allowed_token_ids=(2,)), stop=[2]),
    "prefill": request(range(60, 100), phase="prefill"),
    "error": request([5], 4, Sampling(guide=Guide("regex", "("))),
    "cancelled": request([6], 1000),
}


async def record(stem):
    with tempfile.TemporaryDirectory() as folder:
        async with running(BuiltinKit(save_tiny_model(folder)).spec("prefill")) as client:
            batches = watch_batches(client)
            streams = [client.submit(replace(r, request_id=name)) for name, r in REQUESTS.items()]
            responses = [await assemble(stream) for stream in streams[:-1]]
            streams[-1].abort()
            responses.append(await assemble(streams[-1]))
    stem.with_suffix(".frames").write_bytes(b"".join(map(encode_framed, batches)))
    lines = msgspec.json.Encoder().encode_lines(responses)
    stem.with_suffix(".jsonl").write_bytes(lines)


if __name__ == "__main__":
    asyncio.run(record(Path(__file__).with_name(sys.argv[1])))
