import re
from pathlib import Path

import pytest

from baton.contract.codec import decode, encode
from baton.settings.engine_args.keywords import accepts, load_keywords
from baton.settings.engine_args.legacy_names import RENAMED, SWITCHES
from baton.settings.schema.flags import to_argv
from baton.settings.worker import WorkerSettings

CONFIGS = Path(__file__).parents[2] / "configs" / "engines"
PREFILL = ("--disaggregation-mode", "prefill")
DECODE = ("--disaggregation-mode", "decode")


def test_a_prefill_worker_gets_exactly_these_options(worker):
    spec = worker(*PREFILL, "--logits-processor", "my.module:make").spec
    assert spec.factory == "baton.engines.trtllm.factory:create"
    assert spec.options == {
        "role": "prefill",
        "logits_processors": ["my.module:make"],
        "engine_args": {
            "model": "org/model",
            "backend": "pytorch",
            "dtype": "auto",
            "load_format": "auto",
            "trust_remote_code": False,
            "tensor_parallel_size": 1,
            "pipeline_parallel_size": 1,
            "enable_attention_dp": False,
            "max_beam_width": 1,
            "disable_overlap_scheduler": True,
            "enable_iter_perf_stats": True,
            "scheduler_config": {"capacity_scheduler_policy": "GUARANTEED_NO_EVICT"},
            "cache_transceiver_config": {"backend": "NIXL", "kv_transfer_timeout_ms": 60000},
            "kv_cache_config": {
                "event_buffer_max_size": 100000,
                "free_gpu_memory_fraction": 0.9,
            },
        },
    }


def test_other_roles_overlap_and_an_aggregated_one_has_no_transceiver(worker):
    assert worker(*DECODE).engine_args["disable_overlap_scheduler"] is False
    assert worker().engine_args["disable_overlap_scheduler"] is False
    assert "cache_transceiver_config" not in worker().engine_args


def test_publishing_can_be_turned_off(worker):
    args = worker("--no-publish-events-and-metrics").engine_args
    assert "event_buffer_max_size" not in args["kv_cache_config"]
    assert not args["enable_iter_perf_stats"]


@pytest.mark.parametrize("engine", ["trtllm", "builtin"])
def test_each_layer_beats_the_one_below(worker, engine):
    env, flag = {"TRTLLM_MAX_BATCH_SIZE": "1"}, ["--max-batch-size", "2"]
    file, override = "max_batch_size: 3", ["--override-engine-args", '{"max_batch_size": 4}']
    resolved = [
        worker(engine=engine, env=env),
        worker(*flag, engine=engine, env=env),
        worker(*flag, engine=engine, env=env, file=file),
        worker(*override, *flag, engine=engine, file=file),
        worker("--trtllm.max_batch_size", "5", *override, engine=engine, file=file),
    ]
    assert [result.engine_args["max_batch_size"] for result in resolved] == [1, 2, 3, 4, 5]
    assert [result.settings.max_batch_size for result in resolved] == [1, 2, 3, 4, 5]
    assert resolved[2].notices == (
        "engine.yaml:1: max_batch_size is 3, and overrules --max-batch-size 2",
    )


def test_sections_merge_and_keep_their_siblings(worker):
    args = worker(
        *DECODE,
        *("--kv-block-size", "16", "--num-kv-blocks", "10", "--kv-transfer-timeout-seconds", "2.5"),
        *("--override-engine-args", '{"kv_cache_config": {"enable_block_reuse": true}}'),
        *("--trtllm.speculative_config.max_draft_len", "3"),
        file="kv_cache_config: {dtype: fp8}\ncache_transceiver_config: {backend: ucx}\n"
        "speculative_config: {decoding_type: MTP}",
    ).engine_args
    assert args["kv_cache_config"] == {
        "dtype": "fp8",
        "enable_block_reuse": True,
        "event_buffer_max_size": 100000,
        "free_gpu_memory_fraction": 0.9,
        "max_tokens": 160,
        "tokens_per_block": 16,
    }
    assert args["cache_transceiver_config"] == {"backend": "UCX", "kv_transfer_timeout_ms": 2500}
    assert args["speculative_config"] == {"decoding_type": "MTP", "max_draft_len": 3}


def test_a_flag_at_its_default_is_not_overruled_in_silence(worker):
    file = "trust_remote_code: true"
    assert worker(file=file).notices == ()
    assert worker("--no-trust-remote-code", file=file).notices == (
        "engine.yaml:1: trust_remote_code is true, and overrules --trust-remote-code False",
    )


def test_a_null_override_takes_back_the_files_section(worker):
    override = ("--override-engine-args", '{"cache_transceiver_config": null}')
    file = "cache_transceiver_config: {backend: UCX}\nmax_seq_len: 9"
    assert not worker(*override, file=file).engine_args["cache_transceiver_config"]
    args = worker(*DECODE, *override, file=file).engine_args
    assert (args["cache_transceiver_config"]["backend"], args["max_seq_len"]) == ("NIXL", 9)


def test_a_dry_run_shows_what_the_adapter_changes(worker):
    file = "kv_cache_config: {kv_events_config: {endpoint: x}}"
    resolved = worker("--logits-processor", "my.module:make", file=file)
    assert resolved.engine_args["disable_overlap_scheduler"] is True
    assert "kv_events_config" not in resolved.engine_args["kv_cache_config"]
    assert len(resolved.notices) == 2


def test_a_dry_run_refuses_what_the_adapter_would(refusal):
    file = "{skip_tokenizer_init: true, speculative_config: {decoding_type: MTP}}"
    assert "needs the tokenizer" in refusal("--guided-decoding-backend", "xgrammar", file=file)
    assert "drafted tokens" in refusal("--logits-processor", "my.module:make", file=file)


def test_a_shared_gpu_scales_the_files_fraction(worker):
    file = "kv_cache_config: {free_gpu_memory_fraction: 0.7}"
    args = worker("--gpu-memory-share", "0.5", file=file).engine_args
    assert args["kv_cache_config"]["free_gpu_memory_fraction"] == 0.35


def test_a_model_in_the_file_is_also_the_one_that_is_registered(worker):
    resolved = worker(file="model: other/model")
    assert resolved.engine_args["model"] == resolved.served_model_name == "other/model"


def test_dotted_keys_in_a_graph(worker):
    args = {"trtllm.cuda_graph_config": {"batch_sizes": [1, 2]}, "trtllm.max_seq_len": None}
    resolved = worker("--max-seq-len", "9", *to_argv(WorkerSettings, args))
    assert resolved.engine_args["cuda_graph_config"] == {"batch_sizes": [1, 2]}
    assert resolved.engine_args["max_seq_len"] is None


def test_quoted_values_read_like_clean_ones(worker):
    clean = (
        "max_seq_len: 4096\nenable_chunked_prefill: true\nrevision: '1.10'\n"
        "kv_cache_config: {free_gpu_memory_fraction: 0.5}\ncuda_graph_config: {batch_sizes: [1, 2]}"
    )
    quoted = (
        "max_seq_len: '4096'\nenable_chunked_prefill: 'yes'\nrevision: 1.10\nkv_cache_config: "
        "{free_gpu_memory_fraction: '0.5'}\ncuda_graph_config: {batch_sizes: ['1', 2.0]}"
    )
    assert repr(worker(file=quoted).engine_args) == repr(worker(file=clean).engine_args)


@pytest.mark.parametrize("file", ["", "# none", "kv_cache_config:\ncache_transceiver_config:\n"])
def test_an_empty_file_or_heading_changes_nothing(worker, file):
    assert worker(*DECODE, file=file).engine_args == worker(*DECODE).engine_args


def test_an_undescribed_section_passes_through_to_the_engines_process(worker):
    spec = worker(file="moe_config:\n  load_balancer:\n    layers: {3: [0, {a: 1}]}").spec
    balancer = spec.options["engine_args"]["moe_config"]["load_balancer"]
    assert balancer == {"layers": {3: [0, {"a": 1}]}}
    assert decode(encode(spec)) == spec


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("\nmax_bach_size: 1", "2: unknown key 'max_bach_size'; did you mean 'max_batch_size'"),
        ("max-seq-len: 1", "1: .* did you mean 'max_seq_len'"),
        ("kv_cach_config:\n  dtype: fp8", "1: .* did you mean 'kv_cache_config'"),
        ("kv_cache_config:\n  dtyp: fp8", "2: unknown key 'dtyp' in kv_cache_config; .* 'dtype'"),
        ("tokens_per_block: 16", "1: .* it belongs under kv_cache_config"),
        ("kv_cache_config:\n  max_seq_len: 16", "2: .* it belongs at the top level"),
        ("pytorch_backend_config:\n  print_iter_logs: true", "2: .* 'print_iter_log'"),
        ("build_config:\n  max_batch_sise: 4", "2: .* did you mean 'max_batch_size'"),
        ("max_seq_len: 8k", "1: max_seq_len: expected a whole number or null, got '8k'"),
        ("max_seq_len: {a: 1}", "1: max_seq_len: expected a single value"),
        ("tensor_parallel_size:", "1: tensor_parallel_size: expected a whole number, got null"),
        ("max_batch_size: 0", "1: max_batch_size: must be at least 1"),
        ("kv_cache_config: 0.9", "1: kv_cache_config: expected a section"),
        ("kv_cache_config: {free_gpu_memory_fraction: 85}", "1: .* at most 1, got 85"),
        ("kv_cache_config: {max_tokens: 8}", "1: .* at least 32, got 8"),
        ("kv_cache_config: {kv_cache_event_hash_algo: v2_sha256}", "1: .* 64-bit hashes"),
        ("cache_transceiver_config: {backend: RDMA}", "1: .* expected DEFAULT or UCX or NIXL"),
        ("cache_transceiver_config:\n  backend: null", "2: .* a decode worker needs a backend"),
        ("cuda_graph_config: {batch_sizes: [1, 4], max_batch_size: 8}", "1: .* must equal"),
        ("moe_expert_parallel_size: 4", "1: .* 4 expert groups"),
        ("backend: tensorrt", "1: backend is 'tensorrt', but Baton runs"),
        ("quant_config:\n  quant_algo: FP8", "1: quant_config is for the TensorRT backend"),
        ("use_cuda_graph: sometimes", "1: use_cuda_graph: expected true or false"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_fix(refusal, file, message):
    assert re.match(f"engine.yaml:{message}", refusal(*DECODE, file=file))


def test_a_mistake_outside_a_file_names_its_flag(refusal):
    message = refusal("--override-engine-args", '{"max_seqlen": 1}')
    assert message.startswith("--override-engine-args: unknown key 'max_seqlen'; did you mean")
    assert "CUDA_VISIBLE_DEVICES" in refusal("--device", "cuda:1")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("build_config: {max_seq_len: 9, opt_batch_size: 2}", "max_seq_len: 9"),
        (
            "build_config: {plugin_config: {tokens_per_block: 64}}",
            "kv_cache_config: {tokens_per_block: 64}",
        ),
        (
            "pytorch_backend_config: {enable_overlap_scheduler: 'false', print_iter_log: true}",
            "{disable_overlap_scheduler: true, print_iter_log: true}",
        ),
        (
            "{cuda_graph_batch_sizes: [1], use_cuda_graph: true, cuda_graph_padding_enabled: true}",
            "cuda_graph_config: {batch_sizes: [1], enable_padding: true}",
        ),
        ("{use_cuda_graph: false, cuda_graph_batch_sizes: [1]}", "cuda_graph_config: null"),
        ("moe_load_balancer: {num_slots: 8}", "moe_config: {load_balancer: {num_slots: 8}}"),
        ("{kv_cache_config: {dtype: fp8}, kv_cache_dtype: auto}", "kv_cache_config: {dtype: fp8}"),
        ("enable_sleep: true", "sleep_config: {}"),
        ("moe_backend: WideEP", ""),
        ("{sampler_type: auto, kv_cache_config: {onboard_blocks: true}}", ""),
        ("num_postprocess_workers: 4", ""),
        ("model_name: other/model", ""),
    ],
)
def test_older_names_become_todays_with_a_notice(worker, old, new):
    resolved = worker(file=old)
    assert resolved.engine_args == worker(file=new).engine_args
    assert resolved.notices[0].startswith("engine.yaml:1: ")


def test_an_older_file_may_name_the_model(worker):
    resolved = worker(model="", file="model_name: org/name\nmodel_path: /models/name")
    assert resolved.engine_args["model"] == "/models/name"
    assert resolved.served_model_name == "org/name"


def test_every_older_name_leads_to_a_listed_key():
    targets = [*RENAMED.values(), *(key for key, _, _ in SWITCHES.values())]
    keywords = load_keywords(None)
    assert [key for key in targets if not accepts(keywords, tuple(key.split(".")))] == []


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("kv_cache_config: {enable_block_reuse: false}", "turns KV events off"),
        ("kv_cache_config: {event_buffer_max_size: 0}", "turns KV events off"),
        ("cache_transceiver_config: {kv_transfer_timeout_ms: null}", "never freed"),
    ],
)
def test_a_costly_choice_is_kept_with_a_notice(worker, file, words):
    (notice,) = worker(*PREFILL, file=file).notices
    assert words in notice


@pytest.mark.parametrize("role", ["aggregated", "prefill", "decode"])
@pytest.mark.parametrize(("family", "gpus"), [("dense", 1), ("moe", 8)])
def test_the_shipped_files_resolve_without_a_notice(worker, family, gpus, role):
    file = CONFIGS / family / f"{role}.yaml"
    resolved = worker("--disaggregation-mode", role, "--extra-engine-args", str(file))
    assert resolved.notices == ()
    assert resolved.engine_args["tensor_parallel_size"] == gpus
    assert resolved.engine_args["enable_chunked_prefill"]
