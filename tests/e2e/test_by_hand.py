"""Three terminals, no environment and no supervisor."""

import contextlib
import json
import signal

import openai
import pytest

from baton.runtime.addresses import free_port
from tests.support.graphs import openai_client
from tests.support.processes import Running, run_module, wait_until


@pytest.mark.parametrize(
    "order", [("frontend", "prefill", "decode"), ("decode", "prefill", "frontend")], ids="-".join
)
def test_they_find_each_other_in_any_order(order, tiny_model, tmp_path):
    port = free_port()
    client = openai_client(f"http://127.0.0.1:{port}")
    env = {"TMPDIR": tmp_path}  # the default state directory, but not the developer's own

    def start(role):
        if role == "frontend":
            return Running("baton.frontend", "--port", port, env=env)
        flags = ("--model-path", tiny_model, "--disaggregation-mode", role, "--device", "cpu")
        return Running("worker", *flags, env=env)

    def split_with_a_cache_hit():
        fields = {"nvext": {"extra_fields": ["worker_id", "timing"]}}
        with contextlib.suppress(openai.APIStatusError):
            route = client.completions.create(
                model=tiny_model, prompt="x" * 100, max_tokens=2, extra_body=fields
            ).nvext
            return route["timing"].get("kv_hit_rate") and route["worker_id"]

    with contextlib.ExitStack() as stack:
        running = []
        for role in order:
            running.append(stack.enter_context(start(role)))
            running[-1].wait_for_output("Listening at" if role == "frontend" else "Serving")
        rows = json.loads(run_module("baton", "ps", "--json", env=env).stdout)
        ids = {row["role"]: row["worker_id"] for row in rows}
        wanted = {f"{role}_worker_id": ids[role] for role in ("prefill", "decode")}
        wait_until(
            lambda: wanted.items() <= (split_with_a_cache_hit() or {}).items(),
            "a split request whose prefix the router knows",
        )
        for each in running:
            each.process.send_signal(signal.SIGINT)
        assert [each.wait() for each in running] == [0, 0, 0]
