from baton.bench.growth import Load, peak_bytes, step_seconds


def test_it_runs_a_load_to_its_end():
    load = Load(prompt_tokens=50, requests=3, blocks=20)
    assert step_seconds(load) > 0
    assert peak_bytes(load) > 0
