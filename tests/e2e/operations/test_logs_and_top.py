import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sys

import openai
import pytest

from tests.support.gateways import GatewayClient
from tests.support.processes import environment, run_module, wait_until
from tests.support.routing import Router, new_tokens

SECRET = "my password is swordfish"


def records(graph):
    return [json.loads(line) for line in graph.output.splitlines()]


def test_one_id_runs_through_every_process_and_no_prompt_does(router_graph):
    def processes():
        lines = [each for each in records(router_graph) if each.get("request_id") == request_id]
        return {each["process"]: each for each in lines}

    router = Router(router_graph)
    with pytest.raises(openai.BadRequestError):
        router_graph.chat(SECRET, extra_body={"prompt_logprobs": 21})
    answer = router.ask(SECRET, max_tokens=5)
    request_id, (prefill, decode) = answer.id.removeprefix("cmpl-"), router.workers_of(answer)
    wait_until(lambda: set(processes()) == {"frontend", prefill, decode}, processes)
    assert processes()[prefill]["prompt_tokens"] == len(SECRET)
    assert processes()[decode]["output_tokens"] == 5
    assert all({"time", "level", "message"} <= each.keys() for each in records(router_graph))
    assert "swordfish" not in router_graph.output
    engine_lines = [each for each in records(router_graph) if "KV cache holds" in each["message"]]
    assert {each["target"] for each in engine_lines} == {"baton.engines.builtin.factory"}


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_logs_follows_a_served_request_by_the_id_of_its_answer(router_graph, path):
    def followed():
        flags = ("--request", answer["id"], "--state-dir", router_graph.state_dir)
        lines = map(json.loads, run_module("baton", "logs", *flags).stdout.splitlines())
        return {each["process"].partition("-")[0] for each in lines}

    messages = [{"role": "user", "content": SECRET}]
    body = {"model": router_graph.model, "messages": messages, "max_tokens": 3, "ignore_eos": True}
    answer = GatewayClient(router_graph.port, None).post(path, body).json()
    wait_until(lambda: followed() == {"frontend", "prefill", "decode"}, followed)


def test_top_prints_one_frame(router_graph, tmp_path):
    router, prompt = Router(router_graph), new_tokens(2000)
    router.ask(prompt)
    router.wait_until_it_knows(prompt)
    prefill, _ = router.route(prompt)
    flags = ("--once", "--interval", 0.1, "--svg", tmp_path / "top.svg")
    result = run_module("baton", "top", *flags, "--state-dir", router_graph.state_dir)
    rows = {cells[0]: cells for line in result.stdout.splitlines() if (cells := line.split())}
    row = dict(
        zip(
            ["WORKER", "ROLE", "STATE", "REQUESTS", "POOL", "USED", "HITS"],
            rows[prefill],
            strict=False,
        )
    )
    metrics = router_graph.metrics(prefill).value
    prompt_tokens = "baton_prompt_tokens_total"
    hits = metrics(prompt_tokens, source="cached") / metrics(prompt_tokens)
    assert (row["ROLE"], row["STATE"], row["HITS"]) == ("prefill", "ready", f"{hits:.0%}")
    assert "░" in row["POOL"]
    assert {"prefill-0", "prefill-1", "decode-0", "decode-1"} < rows.keys()
    assert rows["First"][3] in ("ms", "s")
    assert "\x1b" not in result.stdout
    assert prefill in (tmp_path / "top.svg").read_text()


def test_top_redraws_on_a_terminal_and_puts_it_back(router_graph):
    def shown():
        while select.select([ours], [], [], 0)[0]:
            output.extend(os.read(ours, 2**16))
        return output

    (ours, theirs), output = pty.openpty(), bytearray()
    command = [sys.executable, "-m", "baton", "top", "--interval=0.1"]
    env = environment({"TERM": "xterm", "BATON_STATE_DIR": router_graph.state_dir})
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, ours)
        stack.callback(os.close, theirs)
        top = stack.enter_context(subprocess.Popen(command, stdout=theirs, env=env))
        stack.callback(top.kill)
        wait_until(lambda: shown().count(b"decode-1") >= 2, "two frames")
        top.send_signal(signal.SIGINT)
        wait_until(lambda: b"\x1b[?1049l" in shown(), "the normal screen")
        assert top.wait(10) == 0
