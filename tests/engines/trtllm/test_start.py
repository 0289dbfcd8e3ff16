import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from baton.contract import ChildProcessClient, InProcessClient, StartError
from baton.engines.trtllm.environment import environment_defaults
from baton.engines.trtllm.factory import create
from tests.support.trtllm import CURRENT, HAS_REAL, LEGACY, fake_package, worker_spec

CONFIGS = Path(__file__).parents[3] / "configs" / "engines"


@pytest.mark.parametrize(
    "path", sorted(CONFIGS.glob("*/*.yaml")), ids=lambda p: p.parent.name + p.stem
)
async def test_every_shipped_engine_file_starts_unchanged(start, path, caplog):
    adapter = await start(path.stem, "--extra-engine-args", path)
    assert len(await adapter.tokens()) == 12
    assert adapter.client.info.prefills_whole_context
    assert caplog.messages == []


async def test_limits_come_from_the_engine_and_the_model(start):
    adapter = await start("aggregated", "--kv-block-size=16", "--num-kv-blocks=20")
    info = adapter.client.info
    assert (info.layout.block_size, info.num_blocks, info.max_seq_len) == (16, 20, 2048)
    assert (info.vocab_size, info.layout.layers, info.layout.kv_heads) == (259, 2, 2)
    filled = await adapter.answer(range(3, 203), {"max_tokens": None})
    assert (len(filled.choices[0].token_ids), filled.reason) == (120, "length")


async def test_replicas_with_unequal_pools_announce_one_context(start, caplog):
    small, large = [await start("decode", f"--num-kv-blocks={n}") for n in (10, 11)]
    assert replace(small.client.info, num_blocks=11) == large.client.info
    assert "smaller than the context of 2,048 tokens" in caplog.text
    assert len(await small.tokens([5] * 300, {"max_tokens": 20})) == 20
    for prompt, most in (([5] * 300, 21), ([5] * 320, None)):
        failure = (await small.answer(prompt, {"max_tokens": most})).failure
        assert failure.kind == "invalid_request" and "KV cache holds 320 tokens" in failure.message


@pytest.mark.parametrize("release", [CURRENT])
@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ((), 128),
        (("--no-publish-metrics",), 128),
        (("--kv-block-size=32",), 32),
        (("--trtllm.kv_cache_config.tokens_per_block", "64"), 64),
    ],
)
async def test_a_models_own_block_size_holds_unless_one_is_given(
    start, tiny_model, tmp_path, flags, size
):
    config = json.loads(Path(tiny_model, "config.json").read_text()) | {"model_type": "deepseek_v4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    adapter = await start("aggregated", *flags, model=tmp_path)
    assert adapter.client.info.layout.block_size == adapter.fake.pools[0].block_size == size
    await adapter.tokens(range(130), {"max_tokens": 1})
    await adapter.until(lambda: adapter.events)
    assert len(adapter.events[0].block_hashes) == 128 // size


async def test_the_samplers_kernels_are_compiled_before_the_watchdog_starts(start):
    assert (await start()).fake._sampler.has_compiled


@pytest.mark.parametrize("chunked", [False, True])
async def test_decode_offers_to_serve_alone_only_if_any_prompt_fits(start, chunked, caplog):
    adapter = await start("decode", max_num_tokens=64, enable_chunked_prefill=chunked)
    assert adapter.client.info.prefills_whole_context == chunked
    assert ("enable_chunked_prefill" in caplog.text) != chunked
    response = await adapter.answer(range(3, 68))
    assert response.reason == ("length" if chunked else "error")
    assert chunked or "65 tokens, but max_num_tokens is 64" in response.failure.message


async def test_parallelism_reaches_the_engine(start):
    flags = ("--tensor-parallel-size=4", "--pipeline-parallel-size=2", "--expert-parallel-size=2")
    adapter = await start("aggregated", *flags, "--gpus-per-node=4", moe_tensor_parallel_size=2)
    args = adapter.fake._args
    assert (args.tensor_parallel_size, args.pipeline_parallel_size, args.gpus_per_node) == (4, 2, 4)
    assert (args.moe_expert_parallel_size, args.moe_tensor_parallel_size) == (2, 2)
    assert adapter.client.info.data_parallel_size == 1


async def test_arguments_that_a_release_lacks_are_named_and_left_out(tiny_model, release, caplog):
    spec = worker_spec(release, tiny_model, "decode")
    transceiver = spec.options["options"]["engine_args"]["cache_transceiver_config"]
    transceiver["transceiver_runtime"] = "CPP"
    await (await InProcessClient.start(spec)).close()
    assert ("cache_transceiver_config.transceiver_runtime" in caplog.text) == (release == LEGACY)


async def test_a_beam_width_does_not_lock_out_every_request(start, caplog):
    adapter = await start("aggregated", "--max-beam-width=2")
    assert len(await adapter.tokens()) == 12
    assert caplog.messages == []  # the adapter changed nothing that a dry run shows


async def test_options_that_bypass_the_flags_are_adjusted_too(tiny_model, release, caplog):
    spec = worker_spec(release, tiny_model, "aggregated")
    spec.options["options"]["engine_args"]["max_beam_width"] = 2
    await (await InProcessClient.start(spec)).close()
    assert "max_beam_width is set to 1" in caplog.text


@pytest.mark.parametrize(
    ("release", "changes", "cause"),
    [
        (CURRENT, {"cache_transceiver_config": None}, "needs cache_transceiver_config.backend"),
        (CURRENT, {"tensor_parallel_size": 64}, "GPUs are available, but 64 are required"),
        (CURRENT, {"moe_config": {"backend": "WIDEEP"}}, "moe_config.backend"),
        (CURRENT, {"model": "/no/such/folder"}, "/no/such/folder does not exist"),
        (
            CURRENT,
            {"guided_decoding_backend": "xgrammar", "skip_tokenizer_init": True},
            "tokenizer",
        ),
        (LEGACY, {"model_kwargs": {"num_hidden_layers": 1}}, "1.2.1 has no model_kwargs"),
    ],
)
async def test_what_cannot_serve_is_refused_at_start(tiny_model, release, changes, cause, caplog):
    spec = worker_spec(release, tiny_model, "prefill")
    spec.options["options"]["engine_args"].update(changes)
    with pytest.raises(StartError, match=cause):
        await InProcessClient.start(spec)
    assert "Traceback" not in caplog.text


async def test_a_model_without_a_context_length_asks_for_the_flag(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"vocab_size": 9}}))
    with pytest.raises(StartError, match="pass --max-seq-len"):
        await InProcessClient.start(worker_spec(CURRENT, tmp_path, "aggregated"))


@pytest.mark.skipif(HAS_REAL, reason="TensorRT-LLM is installed")
async def test_a_missing_package_is_named(tiny_model):
    with pytest.raises(StartError, match=r"cannot be imported.*--engine builtin"):
        await ChildProcessClient.start(worker_spec("installed", tiny_model, "aggregated"))


def test_the_environment_is_set_before_the_import(tiny_model):
    options = worker_spec(CURRENT, tiny_model, "aggregated").options["options"]
    with fake_package(CURRENT):
        os.environ.update(DYN_LOG="warn", TLLM_LOG_LEVEL="", TRTLLM_NO_USAGE_STATS="")
        engine = create(options, lambda batch: None)
        from tensorrt_llm._fake import release

    engine._llm.shutdown()
    assert (release.LOG_LEVEL, release.SENDS_TELEMETRY) == ("WARNING", False)


@pytest.mark.parametrize(
    ("environ", "level"),
    [
        ({}, None),
        ({"DYN_LOG": "debug"}, "DEBUG"),
        ({"DYN_LOG": "hyper=trace, Error"}, "ERROR"),
        ({"DYN_LOG": "hyper=trace"}, "INFO"),
        ({"DYN_LOG": "debug", "TLLM_LOG_LEVEL": "error"}, None),
        ({"DYN_LOG": "debug", "DYN_SKIP_TRTLLM_LOG_FORMATTING": "1"}, None),
    ],
)
def test_dyn_log_sets_the_log_level(environ, level):
    assert environment_defaults(environ, {}).get("TLLM_LOG_LEVEL") == level


def test_only_the_user_turns_telemetry_on():
    assert environment_defaults({}, {"telemetry_config": {}}) == {"TRTLLM_NO_USAGE_STATS": "1"}
    assert environment_defaults({"TRTLLM_NO_USAGE_STATS": "0"}, {}) == {}
    assert environment_defaults({}, {"telemetry_config": {"disabled": False}}) == {}
