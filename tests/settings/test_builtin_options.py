import msgspec
import pytest

from baton.engines.builtin.options import BuiltinOptions
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings


def options(resolved):
    assert resolved.spec.factory == "baton.engines.builtin.factory:create"
    return msgspec.convert(resolved.spec.options, BuiltinOptions)


def test_no_flag_leaves_the_engines_own_defaults(worker):
    resolved = worker(engine="builtin")
    assert options(resolved) == BuiltinOptions("org/model", handoff="if-possible")
    assert resolved.notices == ()


def test_flags_become_options(worker):
    flags = """
        --disaggregation-mode decode --revision r --tokenizer t --device cuda:1 --dtype float16
        --load-format dummy --kv-block-size 16 --num-kv-blocks 7 --free-gpu-memory-fraction 0.6
        --gpu-memory-share 0.5 --max-batch-size 2 --max-num-tokens 3 --max-seq-len 4
        --kv-lease-seconds 5 --kv-transfer-timeout-seconds 6 --logits-processor a.b:c
        --numerics fast --engine-freeze-seconds 9
    """
    assert options(worker(*flags.split(), engine="builtin")) == BuiltinOptions(
        "org/model",
        revision="r",
        tokenizer="t",
        device="cuda:1",
        dtype="float16",
        numerics="fast",
        engine_freeze_seconds=9,
        load_format="dummy",
        block_size=16,
        num_blocks=7,
        free_gpu_memory_fraction=0.6,
        gpu_memory_share=0.5,
        max_batch_size=2,
        max_num_tokens=3,
        max_seq_len=4,
        lease_seconds=5,
        transfer_timeout_seconds=6,
        logits_processors=("a.b:c",),
    )


def test_each_option_that_a_setting_names_exists():
    named = {setting.builtin_option for setting in settings_of(WorkerSettings)} - {None}
    assert named and named <= set(BuiltinOptions.__struct_fields__)


def test_a_tensorrt_llm_file_applies_where_it_can_and_one_notice_lists_the_rest(worker):
    file = """
        backend: pytorch
        tensor_parallel_size: 1
        enable_chunked_prefill: true
        disable_overlap_scheduler: true
        cuda_graph_config: null
        print_iter_log: true
        kv_cache_config: {max_tokens: 650, enable_block_reuse: false, dtype: fp8}
        cache_transceiver_config: {backend: UCX, kv_transfer_timeout_ms: 1500}
    """
    resolved = worker("--disaggregation-mode", "prefill", engine="builtin", file=file)
    assert options(resolved) == BuiltinOptions(
        "org/model",
        kv_cache_dtype="fp8",
        num_blocks=20,
        prefix_caching=False,
        cuda_graphs=False,
        overlap=False,
        transfer_timeout_seconds=1.5,
    )
    (notice,) = resolved.notices
    assert set(notice.partition(": ")[2].split(", ")) == {
        "print_iter_log",
        "cache_transceiver_config.backend",
    }


@pytest.mark.parametrize(
    ("flags", "file", "start"),
    [
        ("--pipeline-parallel-size 2", "", "--pipeline-parallel-size is 2"),
        ("", "moe_cluster_parallel_size: 2", "engine.yaml:1: moe_cluster_parallel_size is 2"),
        ("--enable-attention-dp", "", "--enable-attention-dp is true"),
        (
            "--tensor-parallel-size 4 --gpus-per-node 2",
            "",
            "--tensor-parallel-size is 4 and --gpus",
        ),
        ("--max-beam-width 2", "", "--max-beam-width is 2"),
        ("", "context_parallel_size: 2", "engine.yaml:1: context_parallel_size is 2"),
        ("", "lora_config:\n  max_loras: 2", "engine.yaml:1: lora_config is a mapping"),
        ("", "dtype: float8", "engine.yaml:1: dtype: the built-in engine does not take 'float8'"),
        ("", r'dtype: "\udc80"', "engine.yaml:1: dtype: the built-in engine does not take"),
    ],
)
def test_what_the_engine_cannot_do_is_refused(refusal, flags, file, start):
    message = refusal(*flags.split(), engine="builtin", file=file)
    assert message.startswith(start)
    assert "--engine trtllm" in message


@pytest.mark.parametrize(
    ("flags", "file", "sizes"),
    [
        ("--tensor-parallel-size 4", "", (4, 1)),
        ("--tensor-parallel-size 4 --expert-parallel-size 2", "", (4, 2)),
        ("", "{tensor_parallel_size: 8, moe_expert_parallel_size: 8}", (8, 8)),
        ("", "{tensor_parallel_size: 8, moe_tensor_parallel_size: 2}", (8, 4)),
        ("", "{tensor_parallel_size: 8, moe_tensor_parallel_size: -1}", (8, 1)),
        (
            "--tensor-parallel-size 8 --expert-parallel-size 2",
            "moe_tensor_parallel_size: 4",
            (8, 2),
        ),
    ],
)
def test_parallel_sizes_reach_the_engine(worker, flags, file, sizes):
    resolved = worker(*flags.split(), engine="builtin", file=file)
    given = options(resolved)
    assert (given.tensor_parallel_size, given.expert_parallel_size) == sizes
    assert resolved.notices == ()


@pytest.mark.parametrize(
    ("flags", "file", "message"),
    [
        ("--expert-parallel-size 2", "", "--expert-parallel-size is 2, which does not divide"),
        (
            "--tensor-parallel-size 4",
            "moe_tensor_parallel_size: 3",
            "engine.yaml:1: moe_tensor_parallel_size is 3, which does not divide the worker's 4",
        ),
        (
            "--tensor-parallel-size 4 --expert-parallel-size 4",
            "moe_tensor_parallel_size: 2",
            "--expert-parallel-size is 4 and engine.yaml:1: moe_tensor_parallel_size is 2, but",
        ),
        (
            "--disaggregation-mode encode",
            "tensor_parallel_size: 2",
            "engine.yaml:1: tensor_parallel_size is 2, but an encode worker",
        ),
        ("--tensor-parallel-size 2 --engine-client in-process", "", "remove --engine-client"),
    ],
)
def test_ranks_that_cannot_run_are_refused(refusal, flags, file, message):
    assert message in refusal(*flags.split(), engine="builtin", file=file)
