import json

import pytest

from baton.errors import BatonError
from baton.planner import step_times
from baton.planner.profile import find_profile, read_profile

PATH = find_profile("h100-llama-3.1-8b")
MEASURED = json.loads(PATH.read_text())
H200 = read_profile(find_profile("h200-llama-3.1-8b")).times


def test_the_model_gives_back_what_was_measured(monkeypatch):
    monkeypatch.setattr(step_times, "padded_rows", int)  # this file's engine padded no prompts
    times = read_profile(PATH).times
    for step in MEASURED["decode"]:
        seconds = times.decode(step["batch"], step["batch"] * (step["context"] + 24))
        assert seconds * 1e3 == pytest.approx(step["ms"], rel=0.03)
    for step in MEASURED["prompt_steps"]:
        seconds = times.step(step["streams"], step["streams"] * 128, [(0, step["tokens"])])
        assert seconds * 1e3 == pytest.approx(step["ms"], rel=0.03, abs=2)


@pytest.mark.slow
def test_a_step_is_padded_to_the_size_of_the_engines_graph():
    from baton.engines.builtin.executor.cuda_graphs import graph_shapes
    from baton.engines.builtin.executor.padding import padded_sizes

    sizes = [shape.num_tokens for shape in graph_shapes(256, 8192) if shape.has_prefills]
    sizes += padded_sizes(8192)[padded_sizes(8192).index(max(sizes)) :]
    for rows in range(1, 8193):
        assert step_times.padded_rows(rows) == min(size for size in sizes if size >= rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "streams", "earlier_keys"),
    [
        (2, 0, 767),
        (2, 0, 768),
        (256, 256, 16_000),
        (257, 0, 16_000),
        (256, 257, 16_000),
        (256, 0, 34_000),
        (256, 0, 35_000),
        (128, 0, 130_000),
        (128, 0, 136_000),
    ],
)
def test_keys_are_read_in_turn_as_the_engine_reads_them(tokens, streams, earlier_keys):
    from baton.engines.builtin.executor.attention_plan import split_tiles, tile_queries

    tiles = tile_queries(streams, [tokens], [earlier_keys + tokens], [0])
    longest = earlier_keys
    if split := split_tiles(tiles, streams + tokens):
        longest = max(end - first for first, end in split[0][:, 4:6])
    in_turn = step_times.keys_read_in_turn(tokens, streams, earlier_keys)
    assert longest <= in_turn < 1.25 * longest


def test_one_stream_beside_a_full_chunk_costs_a_larger_graph():
    assert H200.step(1, 0, [(0, 1023)]) == pytest.approx(23.14e-3, rel=0.01)
    assert H200.step(1, 0, [(0, 1024)]) == pytest.approx(H200.step(128, 0, [(0, 1024)]))
    assert H200.step(1, 0, [(0, 1024)]) > 25.5e-3


def test_a_sustained_step_has_the_pace_of_the_longest_measured_one():
    def slowdown(tokens):
        return H200.step(0, 0, [(0, tokens)], sustained=True) / H200.step(0, 0, [(0, tokens)])

    assert [slowdown(n) for n in (256, 1024, 8000)] == pytest.approx([1, 1.043, 1], abs=0.002)


def test_a_chunk_that_cannot_fill_the_gpu_reads_earlier_keys_quicker_only_if_they_are_split():
    def earlier(tokens):
        return H200.step(0, 0, [(8000, 8000 + tokens)]) - H200.step(0, 0, [(0, tokens)])

    assert earlier(257) == pytest.approx(earlier(1024)) == pytest.approx(8000 * 32 * 44e-9)
    assert earlier(64) < earlier(257) / 3
    assert earlier(8192) == pytest.approx(2 * earlier(4096))


def test_a_cpu_pads_nothing_and_is_filled_by_any_chunk(tmp_path):
    on_cpu = MEASURED | {"engine": MEASURED["engine"] | {"device": "cpu"}}
    (path := tmp_path / "times.json").write_text(json.dumps(on_cpu))
    step = read_profile(path).times.step
    assert step(1, 0, [(0, 1024)]) == pytest.approx(step(0, 0, [(0, 1024)]), rel=0.002)
    earlier = [step(0, 0, [(8000, 8000 + n)]) - step(0, 0, [(0, n)]) for n in (64, 128)]
    assert earlier[1] == pytest.approx(2 * earlier[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "baton-bench"}, "it is baton-bench, version 1"),
        ({"version": 2}, "version 2"),
        ({"engine": None}, r"not from `baton bench engine --json`.*\$.engine"),
        ({"decode": MEASURED["decode"][:5]}, "too few decode steps"),
        ({"tensor_parallel_size": 2}, "is of size 2, but has no `share`"),
        ({"tensor_parallel_size": 0}, "not above 0"),
        ({"prompt_steps": []}, "too few prompt steps"),
        (
            {"prompt_steps": [MEASURED["prompt_steps"][0] | {"tokens": n} for n in (8, 16, 32)]},
            "too few prompt steps",
        ),
        ({"decode": [MEASURED["decode"][0] | {"ms": 0}]}, "not above 0"),
        ({"decode": [MEASURED["decode"][0] | {"sampling": "Greedy"}]}, "unknown sampling"),
    ],
)
def test_a_file_that_cannot_be_fitted_is_refused(change, message, tmp_path):
    (path := tmp_path / "times.json").write_text(json.dumps(MEASURED | change))
    with pytest.raises(BatonError, match=message):
        read_profile(path)
