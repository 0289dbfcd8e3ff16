import json

import pytest

from baton.errors import BatonError
from baton.planner.profile import find_profile, read_profile

PATH = find_profile("h100-llama-3.1-8b")
MEASURED = json.loads(PATH.read_text())


def test_the_model_gives_back_what_was_measured():
    times = read_profile(PATH).times
    for step in MEASURED["decode"]:
        seconds = times.decode(step["batch"], step["batch"] * (step["context"] + 24))
        assert seconds * 1e3 == pytest.approx(step["ms"], rel=0.03)
    for step in MEASURED["prompt_steps"]:
        seconds = times.step(step["streams"], step["streams"] * 128, [(0, step["tokens"])])
        assert seconds * 1e3 == pytest.approx(step["ms"], rel=0.03, abs=2)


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
        ({"decode": [MEASURED["decode"][0] | {"ms": 0}]}, "not above 0"),
        ({"decode": [MEASURED["decode"][0] | {"sampling": "Greedy"}]}, "unknown sampling"),
    ],
)
def test_a_file_that_cannot_be_fitted_is_refused(change, message, tmp_path):
    (path := tmp_path / "times.json").write_text(json.dumps(MEASURED | change))
    with pytest.raises(BatonError, match=message):
        read_profile(path)
