"""The flags of vLLM and SGLang, on a worker's command line and in a graph."""

from pathlib import Path

import pytest
from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

from baton.errors import BatonError
from baton.graph.spec.loader import parse_graph
from baton.settings import parser_names
from baton.settings.schema.flags import parse
from baton.settings.schema.setting import setting_for
from baton.settings.worker import WorkerSettings


def from_graph(args, *sets):
    text = f"workers:\n  w: {{role: aggregated, args: {{{args}}}}}"
    return parse(WorkerSettings, parse_graph(text, Path("g.yaml"), {}, sets).groups[0].argv, {})


@pytest.mark.parametrize(
    ("key", "text", "name", "value"),
    [
        ("max-model-len", "32k", "max_seq_len", 32_000),
        ("max-model-len", "32K", "max_seq_len", 32_768),
        ("max-model-len", "1M", "max_seq_len", 2**20),
        ("context-length", "512", "max_seq_len", 512),
        ("max-num-seqs", "7", "max_batch_size", 7),
        ("max-running-requests", "7", "max_batch_size", 7),
        ("max-num-batched-tokens", "25.6k", "max_num_tokens", 25_600),
        ("gpu-memory-utilization", "0.8", "gpu_memory_share", 0.8),
        ("page-size", "16", "kv_block_size", 16),
        ("tp", "2", "tensor_parallel_size", 2),
        ("ep-size", "2", "expert_parallel_size", 2),
        ("dtype", "half", "dtype", "float16"),
        ("kv-cache-dtype", "fp8_e4m3", "kv_cache_dtype", "fp8"),
        ("tool-call-parser", "openai", "dyn_tool_call_parser", "harmony"),
        ("reasoning-parser", "deepseek-r1", "dyn_reasoning_parser", "deepseek_r1"),
    ],
)
def test_an_alias_sets_batons_setting(key, text, name, value):
    assert getattr(parse(WorkerSettings, [f"--{key}", text], {}), name) == value
    assert getattr(from_graph(f"{key}: {text}"), name) == value


def test_vllms_spellings_work_and_leave_values_alone(worker):
    theirs = ["-tp", "2", "--max_num_seqs=3", "-q", "fp8", "--served_model_name=a_b"]
    ours = ["--tensor-parallel-size=2", "--max-batch-size=3", "--quantization=fp8"]
    needless = ["--enable-auto-tool-choice", "--disable-log-requests", "-dp", "1"]
    assert worker(*theirs, *needless, engine="builtin") == worker(
        *ours, "--served-model-name=a_b", engine="builtin"
    )


def test_the_switches_reach_both_engines(worker):
    flags = ("--enforce-eager", "--no-enable-prefix-caching", "--enable-chunked-prefill")
    builtin = worker(*flags, engine="builtin")
    assert not (builtin.engine_args["cuda_graphs"] or builtin.engine_args["prefix_caching"])
    assert builtin.notices == ()
    args = worker(*flags, file="cuda_graph_config: {max_batch_size: 4}").engine_args
    assert (args["cuda_graph_config"], args["enable_chunked_prefill"]) == (None, True)
    assert args["kv_cache_config"]["enable_block_reuse"] is False


def test_a_share_of_the_whole_gpu_is_not_taken_for_one_of_free_memory(worker, refusal):
    flag = "--gpu-memory-utilization=0.5"
    options = worker(flag, engine="builtin").engine_args
    assert (options["gpu_memory_share"], options["free_gpu_memory_fraction"]) == (0.5, 0.9)
    assert "--free-gpu-memory-fraction" in refusal(flag, engine="trtllm")


@pytest.mark.parametrize(
    ("key", "text", "words"),
    [
        ("mem-fraction-static", "0.8", "--gpu-memory-share"),
        ("max_total_tokens", "4096", "--num-kv-blocks"),
        ("data-parallel-size", "2", "replicas"),
        ("api-key", "swordfish", "gateway"),
        ("max-model-len", "auto", "give a number"),
    ],
)
def test_any_other_flag_gets_its_equivalent(refusal, key, text, words):
    with pytest.raises(BatonError, match=rf"^g\.yaml:2: .*{words}") as caught:
        from_graph(f"{key}: {text}")
    assert words in refusal(f"--{key}", text)
    assert "swordfish" not in str(caught.value)


def test_a_key_that_is_like_no_flag_gets_no_guess():
    with pytest.raises(BatonError, match=r"'scheduling-policy'; docs/reference/flags\.md"):
        from_graph("scheduling-policy: fcfs")


def test_no_refusal_hides_a_flag_that_works():
    refused = [flag for group in WorkerSettings.unsupported_flags for flag in group.flags]
    assert [flag for flag in refused if setting_for(WorkerSettings, flag)] == []


@pytest.mark.parametrize(
    "args",
    [
        "max-batch-size: 2, max-num-seqs: 2",
        "tp: 2, tp-size: 4",
        "no-disable-cuda-graph: true, enforce-eager: true",
    ],
)
def test_two_names_for_one_setting_are_refused(args):
    with pytest.raises(BatonError, match=r"^g\.yaml:2: \S+ and \S+ are one setting"):
        from_graph(args)


def test_set_overrules_a_key_under_its_other_name():
    assert from_graph("max-batch-size: 2", "workers.w.args.max-num-seqs=5").max_batch_size == 5


@pytest.mark.parametrize(
    ("listed", "synonyms", "installed"),
    [
        (parser_names.TOOL_CALL_PARSERS, parser_names.TOOL_CALL_SYNONYMS, get_tool_parser_names),
        (
            parser_names.REASONING_PARSERS,
            parser_names.REASONING_SYNONYMS,
            get_reasoning_parser_names,
        ),
    ],
)
def test_the_parsers_are_those_of_the_installed_dynamo(listed, synonyms, installed):
    assert list(listed) == sorted(installed())
    assert set(synonyms.values()) <= set(listed) and set(synonyms).isdisjoint(listed)
