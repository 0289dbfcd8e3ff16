import json
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

from baton.runtime.addresses import free_port
from tests.support.processes import ROOT, run_module


def test_the_command_and_the_module_are_one():
    command = [Path(sys.executable).with_name("baton"), "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert shown == run_module("baton", "--help").stdout
    assert "Run a graph" in shown


def test_the_version_is_the_distributions():
    assert run_module("baton", "--version").stdout == f"Baton {metadata.version('baton-llm')}\n"


def test_help_loads_nothing_heavy():
    imports = run_module("baton", "--help", env={"PYTHONPROFILEIMPORTTIME": 1}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "baton.cli.main" in loaded
    assert not loaded & {"torch", "dynamo", "transformers", "huggingface_hub", "numpy"}


def test_ps_with_no_graph_says_so_and_creates_nothing(tmp_path):
    result = run_module("baton", "ps", "--state-dir", tmp_path / "none")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: no graph is running")
    assert list(tmp_path.iterdir()) == []


def test_a_dry_run_prints_only_json_and_needs_no_model(tmp_path):
    flags = ("--model-path", "no/model", "--engine", "trtllm", "--migration-limit", 2, "--dry-run")
    result = run_module("worker", *flags, "--state-dir", tmp_path / "state")
    assert json.loads(result.stdout)["engine_args"]["model"] == "no/model"
    assert "--migration-limit is the frontend's setting" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_wheel_finds_its_graphs_outside_the_checkout(tmp_path):
    built = run_module("hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert "worker/__main__.py" in wheel.namelist()
    shown = run_module("baton", "up", "none", env={"PYTHONPATH": tmp_path / "site"}, cwd=tmp_path)
    names = sorted(path.stem for path in (ROOT / "graphs").glob("*.yaml"))
    assert f"shipped graphs ({', '.join(names)})" in shown.stderr


def test_a_file_is_no_state_directory():
    result = run_module("baton", "ps", "--state-dir", __file__)
    assert result.stderr.startswith("error: no graph is running")


def test_the_graphs_env_applies_to_the_supervisors_download(tmp_path):
    flags = ("--port", free_port(), "--state-dir", tmp_path, "--model", "no/model")
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    result = run_module("baton", "up", "agg", *flags, "--set=env.HF_HUB_OFFLINE=1", env=env)
    assert "cannot be fetched" in result.stderr
    assert "offline mode" in result.stderr
