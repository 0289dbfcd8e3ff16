"""`baton bench --verify` finds that a split graph keeps its promise."""

import json

from tests.support.processes import run_module

BLOCK = 32


def test_every_answer_keeps_its_bits_warm_and_in_a_batch(split_graph, tmp_path):
    path = tmp_path / "verify.json"
    flags = ("--requests=4", "--input-tokens=60-80", "--output-tokens=6", "--prompt-seed=0")
    result = run_module(
        "baton", "bench", "--verify", "--url", split_graph.url, *flags, "--json", path
    )
    report = json.loads(path.read_text())
    (run,) = report["runs"]
    alone, warm, batch = (run["passes"][name] for name in ("alone", "warm", "batch"))
    assert (report["format"], report["version"]) == ("baton-bench-verify", 1)
    assert (run["failure"], run["unsalted"], run["notes"]) == (None, None, [])
    assert [len(answer["logprobs"]) for answer in alone["answers"]] == [6] * 4
    # A prompt's last token is always computed.
    reusable = sum((answer["input_tokens"] - 1) // BLOCK * BLOCK for answer in alone["answers"])
    assert [each["cached_tokens"] for each in (alone, warm, batch)] == [0, reusable, 0]
    same = {"requests": 4, "same_text": 4, "same_logprobs": 4, "differences": []}
    assert [warm["comparison"], batch["comparison"]] == [same, same]
    assert (run["agrees"], result.returncode) == (True, 0), result.stderr
    members = split_graph.members()
    assert [members[name].numerics for name in ("prefill-0", "decode-0")] == ["exact", "exact"]
    split_graph.wait_until_idle()
