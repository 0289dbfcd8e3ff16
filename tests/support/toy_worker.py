"""A worker with no model, for what only concerns Dynamo's frontend.

python -m tests.support.toy_worker STATE_DIR TOKENIZER_FOLDER ROLE [SECONDS_TO_ANSWER]

It reports each prompt's blocks to the router, and evicts the oldest from a small pool.
"""

import asyncio
import collections
import contextlib
import sys
from pathlib import Path

import uvloop

from baton.runtime.addresses import free_port
from baton.runtime.descriptors import raise_descriptor_limit
from baton.runtime.environment import prepare_dynamo
from baton.runtime.fetch import fetch
from baton.runtime.state import StateDir
from baton.settings.runtime import RuntimeSettings
from tests.support.processes import Running, wait_until

MODEL = "toy"
STALLING = 77  # with this `max_tokens`, the second token never comes
BLOCK_SIZE, POOL_BLOCKS = 4, 2048


@contextlib.contextmanager
def toy_workers(state_dir, folder, roles=("aggregated",), seconds=0, env=None):
    with contextlib.ExitStack() as stack:
        for role in roles:
            worker = Running(__name__, state_dir, folder, role, seconds, env=env)
            stack.enter_context(worker).wait_for_output("registered")
        yield


@contextlib.contextmanager
def toy_frontend(state_dir, *flags, **options):
    """Yields the process, which has a `url`, once it serves the toy workers' model."""
    port = free_port()
    arguments = ("--state-dir", state_dir, "--port", port, *flags)
    with Running("baton.frontend", *arguments, **options) as frontend:
        frontend.url = f"http://127.0.0.1:{port}"
        wait_until(lambda: lists_model(frontend.url), "the toy model", 60)
        yield frontend


def lists_model(url):
    with contextlib.suppress(OSError):
        return MODEL in fetch(f"{url}/v1/models", 5)[1]


class _Pool:
    def __init__(self, events):
        self._events = events
        self._prompts = collections.deque()

    def store(self, tokens):
        count, hashes = len(tokens) // BLOCK_SIZE, [0]
        for start in range(0, count * BLOCK_SIZE, BLOCK_SIZE):
            hashes.append(hash((hashes[-1], *tokens[start : start + BLOCK_SIZE])))
        if not count:
            return
        self._events.publish_stored(tokens[: count * BLOCK_SIZE], [BLOCK_SIZE] * count, hashes[1:])
        self._prompts.append(hashes[1:])
        while sum(map(len, self._prompts)) > POOL_BLOCKS:
            self._events.publish_removed(self._prompts.popleft()[::-1])


async def _serve(folder, role, seconds):
    from dynamo import llm

    from baton.runtime.connection import connect

    settings = RuntimeSettings()
    runtime = connect(settings)
    endpoint = runtime.endpoint(f"{settings.namespace}.{role}.generate")
    pool = _Pool(
        llm.KvEventPublisher(endpoint, kv_block_size=BLOCK_SIZE, enable_local_indexer=True)
    )

    async def generate(request, context):
        pool.store(request["token_ids"])
        await asyncio.sleep(seconds)
        if request["stop_conditions"].get("max_tokens") == STALLING:
            yield {"token_ids": [70]}
            await context.async_killed_or_stopped()
        ticket = {"disaggregated_params": {"toy": 1}} if role == "prefill" else {}
        yield {"token_ids": [70], "finish_reason": "length"} | ticket

    serving = asyncio.ensure_future(endpoint.serve_endpoint(generate))
    kinds, openai = llm.WorkerType, llm.ModelType.Chat | llm.ModelType.Completions
    kind, surface, needs = {
        "aggregated": (kinds.Aggregated, openai, []),
        "prefill": (kinds.Prefill, llm.ModelType.Empty, [[kinds.Decode]]),
        "decode": (kinds.Decode, openai, [[kinds.Prefill]]),
    }[role]
    config = llm.ModelRuntimeConfig()
    config.total_kv_blocks = POOL_BLOCKS
    await llm.register_model(
        *(llm.ModelInput.Tokens, surface, endpoint, folder, MODEL),
        worker_type=kind,
        needs=needs,
        kv_cache_block_size=BLOCK_SIZE,
        runtime_config=config,
    )
    print("registered", flush=True)
    await serving


if __name__ == "__main__":
    state, folder, role, seconds = sys.argv[1:]
    prepare_dynamo(RuntimeSettings(), StateDir.of_process(Path(state)), {"DYN_SYSTEM_PORT": "0"})
    raise_descriptor_limit()
    uvloop.run(_serve(folder, role, float(seconds)))
