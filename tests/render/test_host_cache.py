"""A worker's pod asks for the memory of its host cache."""

import pytest

from tests.support.rendering import SPANNING, render, write_graph


def resources(rendered, pod):
    return rendered.pods[pod]["containers"][0]["resources"]


@pytest.mark.parametrize("target", ["kubernetes", "dynamo"])
def test_only_a_worker_with_a_host_cache_requests_memory(target):
    rendered = render("disagg", target, "--set=workers.decode.args.host-cache-gb=1.5")
    limits = {"limits": {"nvidia.com/gpu": "1"}}
    assert resources(rendered, "decode") == limits | {"requests": {"memory": "1536Mi"}}
    assert resources(rendered, "prefill") == limits


def test_each_pod_of_a_worker_that_spans_nodes_requests_its_part(tmp_path):
    graph = write_graph(tmp_path, **SPANNING)
    rendered = render(graph, "dynamo", "--set=workers.w.args.host-cache-gb=64")
    assert resources(rendered, "w")["requests"] == {"memory": "32768Mi"}
