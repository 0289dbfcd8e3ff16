"""A split graph with weights and KV cache in FP8, whose decode worker drafts."""

from tests.support.graphs import SMOL, running_graph, split
from tests.support.processes import run_module

FLAGS = {"quantization": "fp8", "kv-cache-dtype": "fp8", "speculative-tokens": 6}
PROMPT = "red, green, blue, black, " * 6 + "red,"


def test_it_answers_and_shows_its_acceptance(tmp_path):
    with running_graph(tmp_path, SMOL, split(FLAGS)) as graph:
        text = graph.complete(PROMPT, max_tokens=16).choices[0].text
        assert text == " green, blue, black, red," * 2
        graph.wait_until_idle()
        metrics = graph.metrics("decode-0")
        assert metrics.value("baton_kv_transfers_total", outcome="ok") == 1
        assert metrics.value("baton_speculative_tokens_total", outcome="accepted") > 10
        screen = run_module("baton", "top", "--once", "--state-dir", graph.state_dir).stdout
    assert "DRAFTS" in screen and "100%" in screen
