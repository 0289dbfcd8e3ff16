"""`baton doctor --engine trtllm` as a whole, on the fake."""

import json
import re
import signal

import psutil
import pytest

from baton.doctor.trtllm.checks import CHECKS
from baton.doctor.trtllm.graphs import two_rank_flag
from baton.runtime.addresses import free_port
from tests.support.processes import Running, run_module, wait_until, wait_until_gone
from tests.support.trtllm import CURRENT, fake_environment

DOCTOR = ("baton", "doctor", "--engine", "trtllm")
SECRET = "hf_not_a_real_token"


def broken(folder, fault):
    (folder / "faults").write_text(fault)
    return fake_environment(CURRENT) | {
        "FAKE_TRTLLM_FAULTS": folder / "faults",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }


def skipped(output, cause):
    return re.findall(rf"^note +(\S+) +not tried, since `{cause}` failed$", output, re.MULTILINE)


def test_a_sound_engine_passes_and_the_report_has_no_secret(tmp_path, tiny_model):
    env = broken(tmp_path, "") | {
        "BATON_KV_TRANSFER_TIMEOUT_SECONDS": 4,
        "FAKE_TRTLLM_VIOLATIONS": tmp_path / "violations",
        "HF_TOKEN": SECRET,
        "NCCL_NOTE": f"it is {SECRET}",
        # A deployment's variables, with which no worker of the doctor's would start.
        "DYN_DISCOVERY_BACKEND": "etcd",
        "ETCD_ENDPOINTS": f"http://127.0.0.1:{free_port()}",
        "TRTLLM_TP_SIZE": 64,
    }
    with Running(*DOCTOR, "--model", tiny_model, "--json", env=env) as doctor:
        assert doctor.wait(240) == 0
    lines, _, text = doctor.output.partition("\n{\n")
    report = json.loads("{" + text)
    statuses = {finding["topic"]: finding["status"] for finding in report["findings"]}
    assert [statuses[topic] for topic in CHECKS] == ["ok"] * len(CHECKS), lines
    assert re.findall(r"^ok +(\S+)", lines, re.MULTILINE)[-1] == "two-ranks"
    assert report["versions"]["tensorrt-llm"] == CURRENT
    split, two_ranks = report["graphs"]["split"], report["graphs"]["two-ranks"]
    pool = split["workers"]["decode"]["engine_args"]["kv_cache_config"]
    assert (pool["max_tokens"], pool["free_gpu_memory_fraction"]) == (16384, 0.5)
    assert two_ranks["workers"]["aggregated"]["engine_args"]["tensor_parallel_size"] == 2
    assert any("prefill-0 was killed" in line for line in split["log"])
    assert report["environment"]["NCCL_NOTE"] == "it is <hidden>"
    assert SECRET not in doctor.output
    assert not (tmp_path / "violations").exists()


def test_a_broken_import_is_the_only_failure(tmp_path):
    done = run_module(*DOCTOR, "--json", env=broken(tmp_path, "missing-library"))
    assert done.returncode == 1
    assert re.match(r"failed +import +.*libmpi.so.40.*\n +fix: pip install", done.stderr)
    assert skipped(done.stderr, "import") == list(CHECKS)[1:]
    assert json.loads(done.stdout)["findings"][0]["status"] == "failed"


def test_a_missing_model_is_not_blamed_on_the_engine(tmp_path):
    env = broken(tmp_path, "") | {"CUDA_VISIBLE_DEVICES": "0"}
    done = run_module(*DOCTOR, "--model", tmp_path / "absent", env=env)
    assert re.search(r"failed +model +the model folder .*absent does not exist\n +fix", done.stdout)
    assert skipped(done.stdout, "model") == list(CHECKS)[2:-1]
    assert "not tried, since it needs two GPUs" in done.stdout


def test_ranks_that_do_not_start_give_their_cause(tmp_path, tiny_model):
    done = run_module(*DOCTOR, "--model", tiny_model, env=broken(tmp_path, "no-ranks"))
    assert (done.returncode, done.stderr[:21]) == (1, "error: 1 check failed")
    assert re.search(r"failed +ranks +.*MPI_ERR_SPAWN.*\n +fix: .*mpirun", done.stdout)
    assert skipped(done.stdout, "ranks") == list(CHECKS)[3:]


def test_ctrl_c_leaves_nothing_running(tmp_path, tiny_model):
    rank = tmp_path / "rank.pid"
    with Running(*DOCTOR, "--model", tiny_model, env=broken(tmp_path, "stuck-ranks")) as doctor:
        pid = wait_until(lambda: rank.exists() and rank.read_text(), "a rank", 120)
        family = doctor.family()
        assert psutil.Process(int(pid)) in family
        assert doctor.stop(signal.SIGINT) == 1
    assert doctor.output.endswith("error: stopped before the last check\n")
    wait_until_gone(family)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((*DOCTOR, "disagg"), "leave out GRAPH"),
        ((*DOCTOR, "--timeout", "nan"), "expected 1 to 86400"),
        ((*DOCTOR[:2], "--timeout", "5"), "applies to --engine"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(arguments, words):
    done = run_module(*arguments)
    assert (done.returncode, done.stdout, words in done.stderr) == (1, "", True)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "kind"),
    [(9, 3, "pipeline"), (6, 3, "pipeline"), (14, 2, "tensor"), (8, 1, "tensor")],
)
def test_two_ranks_divide_the_heads_only_if_they_can(heads, kv_heads, kind):
    config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    assert (
        two_rank_flag(config) == two_rank_flag({"text_config": config}) == f"{kind}-parallel-size"
    )
