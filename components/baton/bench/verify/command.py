"""`baton bench --verify`: from its flags to each server's passes, a table and a file."""

import argparse
import contextlib
import dataclasses
import secrets
import sys
from collections.abc import Sequence

from tqdm import tqdm

from baton.bench.interruption import INTERRUPTED_STATUS, run_until_interrupted
from baton.bench.report.files import check_writable, json_settings, write_json
from baton.bench.report.progress import Progress
from baton.bench.serving.client import RequestOptions
from baton.bench.serving.target_flags import api_key, model_from, servers_from
from baton.bench.serving.targets import GraphTarget, UrlTarget
from baton.bench.verify import report
from baton.bench.verify.prompts import DEFAULT_LENGTHS, TextRequest, make_requests
from baton.bench.verify.verification import PASSES, Verification, verify
from baton.errors import BatonError

FORMAT, VERSION = "baton-bench-verify", 1

_LENGTH_FLAGS = ("requests", "input_tokens", "output_tokens")
_GRAPH_FLAGS = ("shape", "dtype", "numerics", "device")
_FLAGS = (
    *("verify", "url", "graph", "state_dir", "model", "served_model_name", *_GRAPH_FLAGS),
    *(*_LENGTH_FLAGS, "concurrency", "seed", "prompt_seed", "prompts", "extra_body", "timeout"),
    *("json", "verbose", "dry_run"),
)
_OWN_FIELDS = ("prompt", "messages", "stream")


def run(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    requests = _requests_from(arguments)
    print(
        f"{len(requests):,} requests of {arguments.input_tokens} words in and up to "
        f"{arguments.output_tokens} tokens out: alone, warm, and {arguments.concurrency:,} at a "
        f"time (--prompt-seed {arguments.prompt_seed})",
        flush=True,
    )
    if arguments.dry_run:
        return
    check_writable(arguments.json)
    results: list[Verification] = []
    with model_from(arguments) as model:
        servers = servers_from(arguments, model)
        finished = run_until_interrupted(_verify_all(servers, requests, arguments, results))
    for result in results:
        if result.passes:
            result.notes = list(report.notes(result))
            print(f"\n{report.render(result)}", flush=True)
    if arguments.json:
        content = {
            "settings": json_settings({name: getattr(arguments, name) for name in _FLAGS}),
            "interrupted": not finished,
            "requests": [request._asdict() for request in requests],
            "runs": results,
        }
        write_json(arguments.json, FORMAT, content, VERSION)
    if not finished:
        raise SystemExit(INTERRUPTED_STATUS)
    if problems := [f"{each.name}: {text}" for each in results if (text := report.problem(each))]:
        raise BatonError("; ".join(problems))


def _check_flags(arguments: argparse.Namespace) -> None:
    for name, value in json_settings(vars(arguments)).items():
        if name not in _FLAGS and value is not False:
            flag = "--" + name.replace("_", "-")
            raise BatonError(f"{flag} is for a timed run, and has no meaning with --verify")
    for name in _GRAPH_FLAGS:
        if getattr(arguments, name) and not arguments.graph:
            raise BatonError(f"--{name} is for --graph; a running server has its own")
    if arguments.prompts == "ids":
        raise BatonError("--verify sends English text; use --prompts text or chat")
    for name in ("requests", "concurrency"):
        if getattr(arguments, name) == 1:
            raise BatonError(f"--{name} must be at least 2 with --verify, or there is no batch")
    for field in _OWN_FIELDS:
        if field in arguments.extra_body:
            raise BatonError(f"--extra-body cannot set `{field}` with --verify")


def _requests_from(arguments: argparse.Namespace) -> list[TextRequest]:
    """It also writes the defaults that take effect into `arguments`."""
    for name in _LENGTH_FLAGS:
        setattr(arguments, name, getattr(arguments, name) or getattr(DEFAULT_LENGTHS, name))
    arguments.concurrency = min(arguments.concurrency or arguments.requests, arguments.requests)
    arguments.prompts = arguments.prompts or "text"
    if arguments.prompt_seed is None:
        arguments.prompt_seed = secrets.randbelow(2**31)  # so that no cache knows the prompts
    given = {name: getattr(arguments, name) for name in _LENGTH_FLAGS}
    lengths = dataclasses.replace(DEFAULT_LENGTHS, **given)
    return make_requests(arguments.prompt_seed, lengths, arguments.seed)


async def _verify_all(
    servers: Sequence[GraphTarget | UrlTarget],
    requests: Sequence[TextRequest],
    arguments: argparse.Namespace,
    results: list[Verification],
) -> None:
    options = RequestOptions(arguments.prompts, arguments.extra_body, arguments.timeout, api_key())
    for server in servers:
        results.append(result := Verification(server.name))
        try:
            await _verify_one(server, requests, arguments, options, result)
        except BatonError as error:
            result.failure = str(error)


async def _verify_one(
    server: GraphTarget | UrlTarget,
    requests: Sequence[TextRequest],
    arguments: argparse.Namespace,
    options: RequestOptions,
    result: Verification,
) -> None:
    def log(line: str) -> None:
        if arguments.verbose:
            tqdm.write(line, sys.stderr)

    async with contextlib.AsyncExitStack() as stack:
        progress = stack.enter_context(Progress(server.name, len(PASSES) * len(requests)))
        if isinstance(server, GraphTarget):
            running = server.running(progress.show_phase, log, result.details)
            server = await stack.enter_async_context(running)
        await verify(server, requests, arguments.concurrency, options, result, progress)
