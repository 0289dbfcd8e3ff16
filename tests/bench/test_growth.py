"""The benchmark measures the work that it says it does. Its figures are not judged here."""

import itertools

from baton.bench import growth
from baton.bench.growth import Load, peak_bytes, step_seconds


def test_the_time_is_divided_among_all_the_steps_of_the_load(monkeypatch):
    monkeypatch.setattr(growth.time, "process_time", itertools.count(0, 384).__next__)
    # 128 tokens each. The small pool holds one request at a time, and the large one all three.
    assert step_seconds(Load(prompt_tokens=50, requests=3, blocks=100)) == 384 / 128
    assert step_seconds(Load(prompt_tokens=1000, requests=3, blocks=36)) == 384 / (3 * 128)


def test_the_peak_includes_the_prompts_that_wait():
    short, long = (peak_bytes(Load(tokens, requests=3, blocks=400)) for tokens in (50, 4050))
    assert long - short >= 3 * 4000 * 8  # a pointer for each further token
