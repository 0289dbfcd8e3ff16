"""KServe's protocol, through Triton's own client."""

import numpy as np
import pytest
from tritonclient.http import InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException

from tests.support.gateways import tensors
from tests.support.graphs import SMOL

PROMPTS = ["The capital of France is", "Once upon a time,", "你好，世"]  # noqa: RUF001


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.triton() as client:
        yield client


@pytest.fixture(scope="module")
def greedy(split_graph):
    return [split_graph.complete(prompt, max_tokens=3).choices[0].text for prompt in PROMPTS]


def test_health_metadata_and_config(client, gateway):
    key = {"headers": gateway.headers}
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata(**key)["extensions"]
    assert not client.is_model_ready("nobody", **key)
    names = [each["name"] for each in client.get_model_repository_index(**key)]
    assert names == [SMOL, "ensemble", "tensorrt_llm_bls", "tensorrt_llm"]
    for name in names:
        assert client.is_model_ready(name, "1", **key)
        metadata = client.get_model_metadata(name, **key)
        config = client.get_model_config(name, **key)
        assert metadata["name"] == config["name"] == name
    assert metadata["outputs"] == [{"name": "sentences", "datatype": "BYTES", "shape": [-1, -1]}]
    assert config["output"] == [{"name": "sentences", "data_type": "TYPE_STRING", "dims": [-1]}]
    assert config["max_batch_size"] > 0
    assert {each["name"]: (each["data_type"], each["optional"]) for each in config["input"]} == {
        "prompts": ("TYPE_STRING", False),
        **dict.fromkeys(["max_length", "max_batch_size", "top_k"], ("TYPE_INT64", True)),
        **dict.fromkeys(["top_p", "temperature"], ("TYPE_FP32", True)),
    }


@pytest.mark.parametrize(
    "binary_in, binary_out, packing",
    [(True, None, None), (False, False, None), (True, False, "gzip"), (False, True, "deflate")],
)
def test_a_batch_comes_back_in_order(client, gateway, greedy, binary_in, binary_out, packing):
    outputs = None if binary_out is None else [InferRequestedOutput("sentences", binary_out)]
    result = client.infer(
        SMOL,
        tensors(PROMPTS, binary_in, max_length=3),
        outputs=outputs,
        request_id="a1",
        headers=gateway.headers,
        request_compression_algorithm=packing,
    )
    assert result.get_response()["id"] == "a1"
    assert ("data" in result.get_output("sentences")) == (binary_out is False)
    expected = [[text if binary_out is False else text.encode()] for text in greedy]
    assert result.as_numpy("sentences").tolist() == expected


def test_each_sampling_input_takes_effect(gateway, greedy):
    def stories(**settings):
        return set(gateway.sentences([PROMPTS[1]] * 4, max_length=3, temperature=2.0, **settings))

    assert len(stories(top_k=0, top_p=0.0)) > 1
    assert stories(top_k=1) == stories(top_p=0.0001) == {greedy[1]}


def test_max_batch_size_bounds_the_prompts_under_way(gateway, split_graph):
    def mean_batch(**settings):
        names = ("baton_batch_size_sum", "baton_batch_size_count")
        before = split_graph.metrics("decode-0")
        gateway.sentences([PROMPTS[1]] * 3, max_length=6, **settings)
        split_graph.wait_until_idle()
        after = split_graph.metrics("decode-0")
        sequences, steps = (after.value(name) - before.value(name) for name in names)
        return sequences / steps

    assert mean_batch(max_batch_size=1) == 1 < mean_batch()


def test_max_length_is_256_by_default(gateway):
    with pytest.raises(InferenceServerException, match=rf"prompt 0: .*\b{8000 + 256}\b"):
        gateway.sentences([" a" * 8000])  # it fits in the context, but not with its answer


def other(name, values, datatype="INT64", kind=np.int64):
    array = np.array(values, kind)
    return InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)


@pytest.mark.parametrize(
    "inputs, message",
    [
        ([other("top_k", [1])], "'prompts' is required"),
        ([other("prompts", [1])], "not BYTES"),
        ([*tensors(PROMPTS), other("seed", [1])], "unexpected input"),
        ([*tensors(PROMPTS), other("top_k", [1, 2, 3])], "the same for every prompt"),
        ([*tensors(PROMPTS), other("top_k", [1, 1])], "one for each prompt"),
        (tensors(["Hi"], temperature=float("nan")), "finite"),
        (tensors(["Hi"], max_batch_size=0), "at least 1"),
        (tensors(["Hi"] * 1025), "the limit is 1024"),
        (tensors(["1, 2, 3, 4, 5,", ""], max_length=4000), "prompt 1: "),
    ],
)
def test_a_bad_request_is_a_400_that_leaves_nothing_running(
    client, gateway, split_graph, inputs, message
):
    with pytest.raises(InferenceServerException, match=message) as error:
        client.infer("ensemble", inputs, headers=gateway.headers)
    assert error.value.status() == "400"
    split_graph.wait_until_idle()


def test_an_unknown_output_and_a_malformed_header_are_400s(client, gateway):
    outputs = [InferRequestedOutput("logits")]
    with pytest.raises(InferenceServerException, match=r"400.*unexpected output"):
        client.infer("ensemble", tensors(["Hi"]), outputs=outputs, headers=gateway.headers)
    reply = gateway.post("/v2/models/ensemble/infer", {}, {"Inference-Header-Content-Length": "9"})
    assert reply.status == 400 and "Inference-Header-Content-Length" in reply.json()["error"]
