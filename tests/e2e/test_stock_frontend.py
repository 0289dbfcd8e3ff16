"""ai-dynamo's own `python -m dynamo.frontend` in front of Baton's workers."""

import contextlib
import importlib.util

import openai
import pytest

from baton.runtime.addresses import free_port
from baton.runtime.environment import dynamo_defaults
from baton.runtime.state import StateDir
from baton.settings.runtime import RuntimeSettings
from tests.support.graphs import openai_client
from tests.support.processes import Running, wait_until

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("dynamo.frontend") is None,
    reason="needs `pip install --no-deps ai-dynamo==1.6.1`, which launch/test.sh runs",
)


@pytest.mark.quick
def test_it_splits_a_request_between_our_workers(tiny_graph):
    port, state_dir = free_port(), StateDir(tiny_graph.state_dir)
    flags = ["--http-host", "127.0.0.1", "--http-port", port, "--discovery-backend", "file"]
    env = dynamo_defaults(RuntimeSettings(), state_dir)
    client = openai_client(f"http://127.0.0.1:{port}")
    options = {"max_tokens": 12, "temperature": 1, "seed": 1}

    def split_answer():
        with contextlib.suppress(openai.APIError):
            answer = client.completions.create(
                model=tiny_graph.model,
                prompt="Through the stock frontend",
                extra_body={"nvext": {"extra_fields": ["worker_id"]}},
                **options,
            )
            used = answer.nvext["worker_id"]  # an unsplit request names one worker for both
            return used.get("prefill_worker_id") not in (None, used["decode_worker_id"]) and answer

    with Running("dynamo.frontend", *flags, "--router-mode", "kv", env=env):
        answer = wait_until(split_answer, "a split answer", seconds=60)
    ours = tiny_graph.complete("Through the stock frontend", **options)
    assert (answer.choices, answer.usage) == (ours.choices, ours.usage)
    assert (
        answer.nvext["worker_id"]["prefill_worker_id"]
        == tiny_graph.members()["prefill-0"].worker_id
    )
    tiny_graph.wait_until_idle()
