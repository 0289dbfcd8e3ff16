"""An update under CUDA graphs, which go on reading the tensors that they were captured with."""

from unittest import mock

import pytest
import torch

from baton import LLM
from baton.engines.builtin.layers.fp8 import has_fp8
from tests.support.updates import bits, save_pair, trainer

OPTIONS = {"engine": "builtin", "device": "cuda", "dtype": "bfloat16", "num_kv_blocks": 64}


@pytest.mark.parametrize(
    ("name", "quantization"),
    [("llama-tied-sharded", None), ("mixtral", None), ("mixtral", "fp8"), ("gemma", None)],
)
def test_the_same_graphs_give_the_bits_of_a_fresh_start(tmp_path, name, quantization):
    if quantization and not has_fp8(torch.device("cuda")):
        pytest.skip("needs a GPU with FP8")
    old, new = save_pair(tmp_path, name)
    options = OPTIONS | {"max_num_tokens": 128} | ({"quantization": "fp8"} if quantization else {})
    with LLM(new, **options) as fresh:
        expected = bits(fresh)
    graph = torch.cuda.CUDAGraph
    with LLM(old, **options) as llm:
        assert bits(llm) != expected
        with (
            mock.patch.object(graph, "capture_begin", side_effect=AssertionError("a new graph")),
            mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay,
        ):
            llm.update_weights(trainer(new).cuda().named_parameters())
            assert bits(llm) == expected
        assert replay.called
