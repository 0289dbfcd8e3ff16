"""Workers that are started by hand beside others which they do not match."""

import pytest

from tests.support.graphs import LETTERS, group, running_graph
from tests.support.processes import Running, wait_until
from tests.support.replies import ask


@pytest.fixture(scope="module")
def graph(tmp_path_factory, tiny_model):
    blanks = dict.fromkeys(("DYN_TCP_TLS_CERT_PATH", "DYN_TCP_TLS_KEY_PATH", "ETCD_ENDPOINTS"), "")
    workers = {"decode": group("decode", env=blanks)}  # an empty variable is an unset one
    with running_graph(tmp_path_factory.mktemp("mismatch"), tiny_model, workers) as graph:
        yield graph


def by_hand(graph, role, *flags):
    shared = ("--model-path", graph.model, "--device", "cpu", "--state-dir", graph.state_dir)
    return Running("worker", *shared, "--disaggregation-mode", role, *flags)


def test_a_replica_that_dynamo_would_ignore_exits_and_names_the_fields(graph):
    with by_hand(graph, "decode", "--kv-block-size", 16, "--max-seq-len", 512) as replica:
        replica.wait_for_output("error: ")
        assert replica.wait() == 1
    assert "block_size is 16 here and 32 there; max_seq_len is 512 here and 2048" in replica.output
    assert "Traceback" not in replica.output


def test_a_prefill_worker_that_differs_is_named_and_changes_no_answer(graph):
    case = {"prompt": "x" * 100, "max_tokens": 30, **LETTERS}
    expected = ask(graph, **case)
    with by_hand(graph, "prefill", "--dtype", "bfloat16", "--numerics", "fast") as prefill:
        prefill.wait_for_output("dtype is 'bfloat16' here and 'float32' there")
        prefill.wait_for_output("Serving")
        row = graph.members()[f"prefill-{prefill.process.pid}"]
        assert row.numerics == "fast"
        graph.wait_for_output(f"differs from the prefill worker {row.worker_id}: dtype is")
        wait_until(graph.splits_again, "a split request")
        assert ask(graph, **case) == expected
        graph.wait_for_output("from this one: dtype is 'float32' here and 'bfloat16' there")
        assert graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok") == 0
        graph.wait_until_idle()
