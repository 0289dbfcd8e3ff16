"""`--host-cache-gb` and `--max-pause-ms`, on each engine and as keywords of `LLM`."""

import pytest

from baton.api.arguments import resolve_keywords
from baton.errors import BatonError

GIB = 2**30
TWO_GIB = f"kv_cache_config: {{host_cache_size: {2 * GIB}}}\n"
NO_REUSE = "kv_cache_config: {enable_block_reuse: false}\n"


def options(resolved):
    return resolved.engine_args["host_cache_gb"], resolved.engine_args["max_pause_ms"]


def host_cache_size(resolved):
    return resolved.engine_args["kv_cache_config"].get("host_cache_size")


def test_the_built_in_engine_takes_them_and_both_are_off_by_default(worker):
    assert options(worker(engine="builtin")) == (0, None)
    flags = ("--host-cache-gb", "1.5", "--max-pause-ms", "25", "--tensor-parallel-size", "2")
    assert options(worker(*flags, engine="builtin")) == (1.5, 25)
    env = {"BATON_HOST_CACHE_GB": "4", "BATON_MAX_PAUSE_MS": "0.5"}
    assert options(worker(engine="builtin", env=env)) == (4, 0.5)


@pytest.mark.parametrize("flag", ["--host-cache-gb", "--max-pause-ms"])
@pytest.mark.parametrize("value", ["nan", "inf", "-inf", "1e999", "-1", "much"])
def test_what_is_no_amount_is_refused_by_name(refusal, flag, value):
    assert refusal(f"{flag}={value}", engine="builtin").startswith(f"{flag}: ")


def test_the_limits_of_each_flag_are_named(refusal):
    assert "--max-pause-ms: must be above 0" in refusal("--max-pause-ms=0", engine="builtin")
    assert "--host-cache-gb: must be at least 0 and at most" in refusal("--host-cache-gb=1e308")
    message = refusal(file="kv_cache_config: {host_cache_size: -1}")
    assert message.startswith("engine.yaml:1: kv_cache_config.host_cache_size: must be at least 0")


@pytest.mark.parametrize(
    ("file", "ranks"),
    [
        ("", 1),
        ("tensor_parallel_size: 4", 4),
        ("{tensor_parallel_size: 2, pipeline_parallel_size: 2, context_parallel_size: 2}", 8),
    ],
)
def test_each_rank_of_tensorrt_llm_gets_its_part(worker, file, ranks):
    assert host_cache_size(worker("--host-cache-gb=8", file=file)) == 8 * GIB // ranks
    assert host_cache_size(worker(file=file)) is None


def test_an_engine_file_counts_bytes_for_each_rank_on_both_engines(worker):
    builtin = worker("--tensor-parallel-size=2", engine="builtin", file=TWO_GIB)
    assert (builtin.engine_args["host_cache_gb"], builtin.notices) == (4, ())
    trtllm = worker("--tensor-parallel-size=2", file=TWO_GIB)
    assert (host_cache_size(trtllm), trtllm.settings.host_cache_gb) == (2 * GIB, 4)


@pytest.mark.parametrize("engine", ["builtin", "trtllm"])
@pytest.mark.parametrize(("size", "gb"), [(2 * GIB, 2), (0, 0), ("null", 0)])
def test_an_engine_file_overrules_the_flag(worker, engine, size, gb):
    file = f"kv_cache_config: {{host_cache_size: {size}}}"
    resolved = worker("--host-cache-gb=8", engine=engine, file=file)
    assert resolved.settings.host_cache_gb == gb
    assert resolved.notices == (
        f"engine.yaml:1: kv_cache_config.host_cache_size is {size}, "
        "and overrules --host-cache-gb 8.0",
    )


def test_the_built_in_engine_refuses_the_flag_without_prefix_caching(worker, refusal):
    message = refusal("--host-cache-gb=1", engine="builtin", file=NO_REUSE)
    assert message.startswith("--host-cache-gb")
    assert "engine.yaml:1: kv_cache_config.enable_block_reuse is false" in message
    assert options(worker("--host-cache-gb=0", engine="builtin", file=NO_REUSE)) == (0, None)
    assert host_cache_size(worker("--host-cache-gb=1", file=NO_REUSE)) == GIB


def test_an_engine_file_with_a_host_cache_and_no_prefix_caching_still_starts(worker):
    file = f"kv_cache_config: {{enable_block_reuse: false, host_cache_size: {GIB}}}"
    resolved = worker(engine="builtin", file=file)
    assert resolved.engine_args["host_cache_gb"] == 0
    assert resolved.notices[0].endswith("only tunes TensorRT-LLM: kv_cache_config.host_cache_size")


def test_an_encode_worker_passes_over_it_like_the_other_kv_settings(worker):
    flags = ("--disaggregation-mode=encode", "--host-cache-gb=1", "--num-kv-blocks=8")
    resolved = worker(*flags, engine="builtin", file=NO_REUSE)
    assert (resolved.engine_args["encode_only"], resolved.notices) == (True, ())


def test_the_refusal_of_a_connector_points_to_the_flag(refusal):
    assert "--host-cache-gb" in refusal("--connector", "kvbm")


def test_they_are_keywords_of_llm():
    given = {"model": "m", "host_cache_gb": 2, "max_pause_ms": 50}
    assert options(resolve_keywords(given)) == (2, 50)
    with pytest.raises(BatonError, match=r'^max_pause_ms 50: .* engine="builtin"'):
        resolve_keywords(given | {"engine": "trtllm"})
    with pytest.raises(BatonError, match="host-cache-gb: expected a number"):
        resolve_keywords(given | {"host_cache_gb": float("nan")})
    with pytest.raises(BatonError, match=r"^host_cache_gb .*enable_block_reuse is false"):
        resolve_keywords(given | {"kv_cache_config": {"enable_block_reuse": False}})
