import json
import re
import subprocess
import sys

import pytest

from baton.errors import BatonError

BASE = "--step-times h100-llama-3.1-8b --gpus 3 --ttft 1s --itl 30ms"
MIXED = "--phase 10 8 2000-6000 100-200"


@pytest.fixture
def planned(run_plan):
    return lambda flags: run_plan(f"{BASE} {flags}")


@pytest.mark.slow
def test_it_prints_writes_and_draws_every_layout_without_torch(tmp_path):
    flags = f"plan {BASE} {MIXED} --jobs 2 --json plan.json --plot plan.svg".split()
    python = [sys.executable, "-X", "importtime", "-m", "baton"]
    done = subprocess.run(
        [*python, *flags], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "builtin.core.scheduler" in done.stderr
    assert "torch" not in done.stderr
    assert "simulating: 9/9 layouts" in done.stderr
    assert done.stdout.startswith("Simulated: 3 x llama-3.1-8b in bfloat16 on NVIDIA H100")
    report = json.loads((tmp_path / "plan.json").read_text())
    assert (report["format"], report["version"], report["simulated"]) == ("baton-plan", 1, True)
    kinds = [result["layout"]["kind"] for result in report["results"]]
    assert kinds == ["unsplit"] * 6 + ["fixed"] * 2 + ["balancer"]
    (row,) = (line for line in done.stdout.splitlines() if line.startswith("1 prefill, 2 decode"))
    assert f"{report['results'][6]['good_share']:.1%}" in row
    assert "Simulated goodput" in (tmp_path / "plan.svg").read_text()


def test_it_recommends_splitting_only_when_that_pays(planned):
    assert "Recommended, by simulation: unsplit" in planned(f"{MIXED} --unsplit-tokens 2048")
    strict = planned(f"{MIXED} --unsplit-tokens 2048 --pause 40ms")
    assert "Recommended, by simulation: 1 prefill, 2 decode." in strict
    hopeless = planned("--requests 4 --itl 1ms")
    assert "no request meets the limits" in hopeless
    assert "Recommended" not in hopeless


@pytest.mark.parametrize(
    ("names", "title"),
    [
        ("8b 8b-tp2", "llama-3.1-8b in bfloat16 on NVIDIA H200\n.*\nSizes: 1, 2\\."),
        ("70b-tp2 70b-tp4 70b-tp8", "llama-3.1-70b in bfloat16 on NVIDIA H200\n.*\nSizes: 2, 4, 8"),
    ],
)
def test_the_shipped_sizes_of_a_model_go_together(planned, names, title):
    files = " ".join(f"h200-llama-3.1-{name}" for name in names.split())
    assert re.search(title, planned(f"--gpus 8 --requests 2 --step-times {files}"))


def test_it_replays_a_trace_on_one_gpu(planned, tmp_path):
    row = {"input_length": 1024, "output_length": 1, "hash_ids": [1, 2]}
    lines = [json.dumps(row | {"timestamp": ms}) for ms in (0, 1000)]
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    planned(f"--gpus 1 --trace {tmp_path}/trace.jsonl --json {tmp_path}/plan.json")
    results = json.loads((tmp_path / "plan.json").read_text())["results"]
    assert {(result["layout"]["kind"], result["cached_tokens"]) for result in results} == {
        ("unsplit", 992)
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step-times h100-llama3.1-8b", "nor one of h100-llama-3.1-8b"),
        ("--input-tokens 200000", "context and KV cache hold 131,072"),
        ("--num-kv-blocks 2", "hold 64"),
        ("--prefill-workers 3", "leaves none of 3 for decode"),
        ("--min-prefill 2 --min-decode 2", "no ratio has both"),
        ("--ttft soon", "--ttft: expected a time"),
        ("--plot plan.gif", "must end in one of"),
        (f"{MIXED} --rate 3", "its own rate"),
        (f"{MIXED} --ramp-seconds 11", "shortest phase"),
        ("--phase 1e6 1e6 1 1", "over 1,000,000 requests"),
        ("--phase 1 1e-9 1 1", "no request arrives"),
        ("--workload shifting", "needs --phase"),
    ],
)
def test_bad_flags_are_refused(planned, flags, message):
    with pytest.raises(BatonError, match=message):
        planned(flags)


def test_it_passes_over_months_between_requests(planned):
    assert "the balancer makes 0 moves" in planned("--requests 5 --rate 1e-7 --unsplit-tokens 512")
