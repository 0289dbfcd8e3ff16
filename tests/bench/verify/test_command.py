"""`baton bench --verify` against small servers whose faults are known."""

import argparse
import asyncio
import contextlib
import json
import math
import os
import signal
import zlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton.cli import bench
from baton.errors import BatonError
from baton.runtime.addresses import free_port
from baton.runtime.blocking_portal import BlockingPortal

OPENAI_FIELDS = {"model", "prompt", "messages", "max_tokens", "temperature", "logprobs"}
FOUR = "--requests 4 --output-tokens 3"


class Invariant:
    """It has a prefix cache and takes `cache_salt`, and its answer depends on the prompt alone."""

    fields = OPENAI_FIELDS | {"cache_salt"}

    def __init__(self):
        self.bodies, self.keys, self.cache, self.open = [], set(), set(), 0

    def cache_key(self, prompt, body):
        return prompt, body.get("cache_salt")

    def edit(self, answer, is_cached, is_batched):
        pass

    async def compute(self):
        await asyncio.sleep(0.005)

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        self.keys.add(request.headers.get("Authorization"))
        if unknown := body.keys() - self.fields:
            return web.json_response({"error": {"message": f"unknown {min(unknown)}"}}, status=400)
        prompt = body.get("prompt") or body["messages"][0]["content"]
        is_cached = self.cache_key(prompt, body) in self.cache
        self.cache.add(self.cache_key(prompt, body))
        self.open += 1
        is_batched = self.open > 1
        await self.compute()
        self.open -= 1
        number, words = zlib.crc32(prompt.encode()), len(prompt.split())
        answer = {
            "text": str(number),
            "logprobs": [-number / 2**32 - n for n in range(body["max_tokens"])],
            "usage": {
                "prompt_tokens": words,
                "completion_tokens": body["max_tokens"],
                "prompt_tokens_details": {"cached_tokens": words * is_cached},
            },
        }
        self.edit(answer, is_cached, is_batched)
        text, logprobs = answer["text"], answer["logprobs"]
        choice = {"text": text, "logprobs": logprobs and {"token_logprobs": logprobs}}
        if request.path.endswith("chat/completions"):
            content = [{"logprob": logprob} for logprob in logprobs]
            choice = {"message": {"content": text}, "logprobs": {"content": content}}
        return web.json_response({"choices": [choice], "usage": answer["usage"]})

    @contextlib.asynccontextmanager
    async def serving(self):
        async def models(_):
            return web.json_response({"data": [{"id": "m"}]})

        app = web.Application()
        app.router.add_get("/v1/models", models)
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_post("/v1/chat/completions", self.complete)
        async with TestServer(app) as server:
            yield str(server.make_url("/v1"))


def move_last_bit(answer):
    answer["logprobs"][1] = math.nextafter(answer["logprobs"][1], 0)


class FollowsTheBatch(Invariant):
    def __init__(self):
        super().__init__()
        self.whole_batch = asyncio.Barrier(4)

    async def compute(self):
        """After two trials and two passes it waits for all four, however busy the machine is."""
        await super().compute()
        if len(self.bodies) > 10:
            await asyncio.wait_for(self.whole_batch.wait(), 10)

    def edit(self, answer, is_cached, is_batched):
        if is_batched:
            move_last_bit(answer)


class FollowsTheCache(Invariant):
    def edit(self, answer, is_cached, is_batched):
        if is_cached:
            move_last_bit(answer)


class OtherTextWhenWarm(Invariant):
    def edit(self, answer, is_cached, is_batched):
        answer["text"] += "!" * is_cached


class WithoutLogprobs(Invariant):
    def edit(self, answer, is_cached, is_batched):
        answer["logprobs"] = None


class FailsLongPrompts(Invariant):
    def edit(self, answer, is_cached, is_batched):
        if answer["usage"]["prompt_tokens"] > 50:
            raise web.HTTPServiceUnavailable(text="no room")


class RefusesSalts(Invariant):
    fields = OPENAI_FIELDS


class IgnoresSalts(Invariant):
    def cache_key(self, prompt, body):
        return prompt


class WithoutCache(Invariant):
    def cache_key(self, prompt, body):
        return object()


class WithoutUsage(Invariant):
    def edit(self, answer, is_cached, is_batched):
        answer["usage"] = None


class OneLogprob(Invariant):
    def edit(self, answer, is_cached, is_batched):
        del answer["logprobs"][1:]


def run_command(*argv):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    words = ["--verify", *map(str, argv)]
    bench.run(parser.parse_args(words, argparse.Namespace(state_dir=None)))


@pytest.fixture
def verify(tmp_path, monkeypatch):
    """It returns the command's error, if any, and its JSON."""
    monkeypatch.setenv("BATON_API_KEY", "sesame")

    def run(server, flags=FOUR, *more):
        path, error = tmp_path / "verify.json", None
        with BlockingPortal(server.serving(), "server") as portal:
            try:
                run_command("--url", portal.resource, "--json", path, *flags.split(), *more)
            except (BatonError, SystemExit) as caught:
                error = str(caught)
        return error, json.loads(path.read_text())

    return run


def counts(report):
    passes = report["runs"][0]["passes"]
    comparisons = (passes[name]["comparison"] for name in ("warm", "batch"))
    return [(each["same_text"], each["same_logprobs"]) for each in comparisons]


@pytest.mark.parametrize("prompts", ["text", "chat"])
def test_an_invariant_server_passes(verify, prompts, capsys):
    error, report = verify(server := Invariant(), f"{FOUR} --input-tokens 50 --prompts {prompts}")
    (run,) = report["runs"]
    assert (report["format"], report["version"]) == ("baton-bench-verify", 1)
    assert (error, run["agrees"], run["notes"], counts(report)) == (None, True, [], [(4, 4)] * 2)
    assert [
        (name, each["concurrency"], each["input_tokens"], each["cached_tokens"])
        for name, each in run["passes"].items()
    ] == [("alone", 1, 200, 0), ("warm", 1, 200, 200), ("batch", 4, 200, 0)]
    assert len({answer["text"] for answer in run["passes"]["batch"]["answers"]}) == 4
    assert {(body["temperature"], "messages" in body) for body in server.bodies} == {
        (0, prompts == "chat")
    }
    assert server.keys == {"Bearer sesame"} and "sesame" not in json.dumps(report)
    assert capsys.readouterr().out.split()[-10:-7] == ["Same", "logprobs", "too"]


@pytest.mark.parametrize(
    ("server", "expected", "words"),
    [
        (FollowsTheBatch, [(4, 4), (4, 1)], "same: batch, 3 with other logprobs"),
        (FollowsTheCache, [(4, 0), (4, 4)], "same: warm, 4 with other logprobs"),
        (OtherTextWhenWarm, [(0, 0), (4, 4)], "same: warm, 4 with other text"),
        (WithoutLogprobs, [(4, 0), (4, 0)], "warm, 4 with no logprobs; batch, 4 with no logprobs"),
        (FailsLongPrompts, [(0, 0), (0, 0)], "warm, 4 failed; batch, 4 failed"),
    ],
)
def test_a_fault_fails_the_pass_that_it_belongs_to(verify, server, expected, words):
    error, report = verify(server())
    assert (counts(report), report["runs"][0]["agrees"]) == (expected, False)
    assert error.endswith(words)


@pytest.mark.parametrize(
    ("server", "extra_body", "starts"),
    [
        (RefusesSalts, {}, ["The batch may have found", "The pass `batch` was not cold: 100%"]),
        (Invariant, {"cache_salt": None}, ["The batch may have", "The pass `batch` was not cold"]),
        (IgnoresSalts, {}, ["The pass `batch` was not cold: 100%"]),
        (WithoutCache, {}, ["The pass `warm` found only 0%"]),
        (WithoutUsage, {}, ["The server reports no cached tokens"]),
        (OneLogprob, {}, ["12 answers had fewer logprobs than tokens"]),
    ],
)
def test_a_note_says_what_a_pass_could_not_show(verify, server, extra_body, starts, capsys):
    error, report = verify(server(), FOUR, "--extra-body", json.dumps(extra_body))
    notes = report["runs"][0]["notes"]
    assert (error, counts(report)) == (None, [(4, 4)] * 2)
    assert [note[: len(start)] for note, start in zip(notes, starts, strict=True)] == starts
    assert notes[0] in capsys.readouterr().out


def test_a_second_run_starts_cold_unless_it_has_the_same_prompt_seed(verify):
    server = RefusesSalts()
    first, second = (verify(server)[1] for _ in range(2))
    _, again = verify(server, FOUR, "--prompt-seed", first["settings"]["prompt_seed"])
    assert again["requests"] == first["requests"] != second["requests"]
    assert second["runs"][0]["passes"]["alone"]["cached_tokens"] == 0
    assert "The pass `alone` was not cold" in again["runs"][0]["notes"][1]


def test_a_server_that_cannot_be_asked_fails_at_once_and_spares_the_others(verify):
    error, report = verify(Invariant(), FOUR, "--url", f"127.0.0.1:{free_port()}")
    assert [run["agrees"] for run in report["runs"]] == [True, False]
    assert "Cannot connect" in error
    error, _ = verify(server := Invariant(), FOUR, "--extra-body", '{"top_q": 1}')
    assert error.endswith("a trial request failed: HTTP 400: unknown top_q")
    assert len(server.bodies) == 1


def test_an_interrupted_run_reports_its_finished_passes_and_does_not_agree(verify):
    class Interrupts(Invariant):
        def edit(self, answer, is_cached, is_batched):
            if len(self.bodies) == 7 and is_cached:
                os.kill(os.getpid(), signal.SIGINT)

    status, report = verify(Interrupts())
    (run,) = report["runs"]
    assert (status, report["interrupted"], run["agrees"]) == ("130", True, False)
    assert run["notes"] == ["These passes did not finish: warm, batch."]


def test_the_defaults(capsys):
    run_command("--dry-run", "--prompt-seed", 7)
    assert capsys.readouterr().out == (
        "32 requests of 100 to 400 words in and up to 128 tokens out: "
        "alone, warm, and 32 at a time (--prompt-seed 7)\n"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 2", "--rate is for a timed run"),
        ("--warm-up 0", "--warm-up is for a timed run"),
        ("--together", "--together is for a timed run"),
        ("--numerics fast", "--numerics is for --graph"),
        ("--prompts ids", "use --prompts text or chat"),
        ("--requests 1", "--requests must be at least 2"),
        ("--concurrency 1", "--concurrency must be at least 2"),
        ('--extra-body {"stream":true}', "cannot set `stream`"),
        ("engine --model m", "cannot go with `engine`"),
    ],
)
def test_a_flag_that_means_nothing_here_is_refused(flags, message):
    with pytest.raises(BatonError, match=message):
        run_command("--dry-run", *flags.split())
