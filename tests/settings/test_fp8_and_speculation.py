"""The three flags, on each engine."""

FLAGS = ("--kv-cache-dtype", "fp8", "--speculative-tokens", "4")


def test_the_built_in_engine_takes_them(worker):
    args = worker(*FLAGS, "--quantization", "fp8", engine="builtin").engine_args
    given = [args[name] for name in ("quantization", "kv_cache_dtype", "speculative_tokens")]
    assert given == ["fp8", "fp8", 4]


def test_an_engine_file_sets_the_caches_type_on_the_built_in_engine_if_it_has_that_type(worker):
    known = worker(engine="builtin", file="kv_cache_config: {dtype: fp8}")
    assert (known.engine_args["kv_cache_dtype"], known.notices) == ("fp8", ())
    other = worker(engine="builtin", file="kv_cache_config: {dtype: nvfp4}")
    assert other.engine_args["kv_cache_dtype"] == "auto"
    assert other.notices[0].endswith("only tunes TensorRT-LLM: kv_cache_config.dtype")


def test_tensorrt_llm_gets_its_own_settings(worker):
    args = worker(*FLAGS).engine_args
    assert args["kv_cache_config"]["dtype"] == "fp8" and args["disable_overlap_scheduler"]
    assert args["speculative_config"].items() >= {("decoding_type", "NGram"), ("max_draft_len", 4)}
    overruled = worker(*FLAGS, "--trtllm.disable_overlap_scheduler", "false")
    assert overruled.engine_args["disable_overlap_scheduler"]
    assert "dtype" not in worker().engine_args["kv_cache_config"]
    prefill = worker(*FLAGS, "--disaggregation-mode", "prefill")
    assert "speculative_config" not in prefill.engine_args


def test_an_engine_files_own_speculation_wins(worker):
    resolved = worker(*FLAGS, file="speculative_config: {decoding_type: MTP}")
    assert resolved.engine_args["speculative_config"] == {"decoding_type": "MTP"}
    assert "engine.yaml:1: speculative_config overrules --speculative-tokens" in resolved.notices


def test_what_cannot_be_done_is_refused_by_name(refusal):
    assert refusal("--quantization", "fp8").startswith("--quantization fp8: TensorRT-LLM takes")
    assert "--quantization" in refusal("--quantization", "awq", engine="builtin")
    assert "--speculative-tokens" in refusal("--speculative-tokens", "33", engine="builtin")
