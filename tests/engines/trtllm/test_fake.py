"""The fake keeps the traps that the adapter avoids, and that its tests so never spring."""

import asyncio
import dataclasses
import importlib
from types import SimpleNamespace

import pytest

from tests.support.trtllm import CURRENT, LEGACY, fake_package

PROMPT = [5, 6, 7]
NIXL = {"cache_transceiver_config": {"backend": "NIXL"}}


@pytest.fixture
def trt(release, tiny_model):
    with fake_package(release):
        api = importlib.import_module("tensorrt_llm.llmapi")
        metrics = importlib.import_module("tensorrt_llm.metrics")
    engines = []

    def load(**args):
        engines.append(api.LLM(tiny_model, **args))
        return engines[-1]

    yield SimpleNamespace(**vars(api), load=load, MetricsCollector=metrics.MetricsCollector)
    for llm in engines:
        llm.shutdown()


def tokens(llm, params=None):
    return llm.generate_async(PROMPT, params).result(10).outputs[0].token_ids


@pytest.mark.parametrize(
    "args", [{"build_config": {}}, {"pytorch_backend_config": {}}, {"kv_cache_config": {"size": 1}}]
)
def test_unknown_arguments_raise_at_any_depth(trt, args):
    with pytest.raises(ValueError, match=next(iter(args))):
        trt.load(**args)


@pytest.mark.parametrize("release", [LEGACY])
def test_the_older_release_lacks_newer_names(trt):
    with pytest.raises(TypeError, match="priority"):
        trt.load().generate_async(PROMPT, priority=1.0)
    with pytest.raises(TypeError, match="disagg_request_id"):
        trt.DisaggregatedParams(disagg_request_id=2**40)


def test_sampling_traps(trt):
    llm = trt.load()
    plain = tokens(llm)
    assert len(plain) == 32 and tokens(llm) == plain
    assert tokens(llm, trt.SamplingParams(stop_token_ids=[plain[2]])) == plain[:2]
    assert tokens(llm, trt.SamplingParams(stop_token_ids=[plain[2]], ignore_eos=True)) == plain
    for wrong in ({"top_k": -1}, {"n": 2}):
        with pytest.raises(ValueError):
            trt.SamplingParams(**wrong)
    with pytest.raises(AttributeError):
        trt.SamplingParams().max_new_tokens = 1
    with pytest.raises(RuntimeError, match="tokenizer"):
        tokens(llm, trt.SamplingParams(end_id=2, stop="a"))
    with pytest.raises(ValueError, match="end_id"):
        tokens(trt.load(skip_tokenizer_init=True))
    with pytest.raises((AttributeError, TypeError), match=r"pickle|local object"):
        tokens(llm, trt.SamplingParams(logits_processor=lambda *_: None))


async def test_a_handle_made_off_the_loop_cannot_be_awaited(trt):
    handle = await asyncio.to_thread(trt.load().generate_async, PROMPT)
    with pytest.raises(AssertionError, match="event loop"):
        await handle


def test_a_handoff_without_a_transceiver_kills_the_engine(trt):
    llm, handoff = trt.load(), trt.DisaggregatedParams(request_type="context_only")
    with pytest.raises(RuntimeError, match="no transceiver") as raised:
        llm.generate_async(PROMPT, disaggregated_params=handoff).result(10)
    assert not isinstance(raised.value, trt.RequestError)
    with pytest.raises(RuntimeError):
        tokens(llm)


@pytest.mark.parametrize("release", [CURRENT])
def test_decode_traps(trt):
    prefill, decode = trt.load(**NIXL), trt.load(**NIXL)

    def generation_only(**changes):
        context = trt.DisaggregatedParams(request_type="context_only", disagg_request_id=2**40)
        done = prefill.generate_async(PROMPT, disaggregated_params=context).result(10)
        params = done.outputs[0].disaggregated_params
        params = dataclasses.replace(params, request_type="generation_only", **changes)
        return decode.generate_async(
            PROMPT, trt.SamplingParams(logprobs=1), None, None, True, None, params
        )

    handle = generation_only().result(10)
    assert handle.outputs[0].token_ids == tokens(decode)
    assert (len(handle.outputs[0].logprobs), handle.cached_tokens) == (31, len(PROMPT))
    with pytest.raises(trt.RequestError, match="bytes"):
        generation_only(opaque_state="AAAA").result(10)
    assert "reused" in prefill._executor.violations[0]
    decode._executor.transfers_paused = True
    generation_only().abort()
    assert "aborted before its output" in decode._executor.violations[-1]


def test_a_second_metrics_collector_raises(trt):
    from prometheus_client import REGISTRY

    first = trt.MetricsCollector({"model_name": "m"})
    with pytest.raises(ValueError, match="Duplicate"):
        trt.MetricsCollector({"model_name": "m"})
    for series in vars(first).values():
        if hasattr(series, "collect"):
            REGISTRY.unregister(series)
