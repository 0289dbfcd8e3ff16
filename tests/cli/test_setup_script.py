"""launch/setup.sh decides when to install. A script that keeps a log stands in for Python here."""

import shutil
import subprocess

import pytest

from tests.support.processes import ROOT, environment

PYTHON = """#!/bin/sh
case "$2" in
  venv) rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; touch "$4/bin/pip"
    echo venv >>"$LOG" ;;
  pip) shift 2; echo "$*" >>"$LOG"; exit "$PIP_STATUS" ;;
  pytest) shift; echo "$*" >>"$LOG" ;;
esac
"""
PLAIN = "install --constraint constraints.txt --editable ."
DYNAMO = "install --no-deps ai-dynamo==1.6.1"


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout"
    shutil.copytree(ROOT / "launch", folder / "launch")
    for name in ("pyproject.toml", "constraints.txt", "constraints-trtllm.txt"):
        (folder / name).touch()
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)
    return folder


def set_up(checkout, *args, pip_status=0, script="setup.sh"):
    """What the script did."""
    log = checkout.parent / "log"
    log.write_text("")
    env = environment({"PYTHON": checkout.parent / "python", "LOG": log, "PIP_STATUS": pip_status})
    command = [checkout / "launch" / script, *args]
    assert subprocess.run(command, env=env, cwd="/", timeout=30).returncode == pip_status
    return log.read_text().splitlines()


def test_it_installs_only_what_is_missing_or_changed(checkout):
    assert set_up(checkout) == ["venv", PLAIN]
    assert set_up(checkout) == []
    assert set_up(checkout, "dev") == [f"{PLAIN}[dev]", DYNAMO]
    (checkout / "pyproject.toml").write_text("changed")
    assert set_up(checkout, "dev") == [f"{PLAIN}[dev]", DYNAMO]
    assert set_up(checkout) == []


def test_an_interrupted_install_starts_again(checkout):
    set_up(checkout, pip_status=130)
    assert set_up(checkout) == ["venv", PLAIN]


def test_the_users_own_environment_is_kept(checkout):
    set_up(checkout, pip_status=1)
    (checkout / ".venv" / "checkout").unlink()
    assert set_up(checkout) == [PLAIN]


def test_a_moved_checkout_gets_a_new_environment(checkout):
    set_up(checkout)
    assert set_up(checkout.rename(checkout.with_name("moved"))) == ["venv", PLAIN]


def test_tensorrt_llm_gets_its_own_pins_and_keeps_them(checkout):
    assert set_up(checkout, "trtllm") == [
        "venv",
        "install --constraint constraints-trtllm.txt --editable .[trtllm]",
        "uninstall --yes kernels",
    ]
    (checkout / ".venv/lib/python3.12/site-packages/tensorrt_llm").mkdir(parents=True)
    assert set_up(checkout) == []
    assert set_up(checkout, "dev") == ["install --editable .[dev]", DYNAMO]


@pytest.mark.parametrize(
    ("args", "command"),
    [
        ([], "pytest --numprocesses=auto"),
        (["--all"], "pytest --numprocesses=auto --all"),
        (["--all", "-k", "name"], "pytest --numprocesses=auto --all -k name"),
        (["tests/cli"], "pytest --numprocesses=auto tests/cli"),
    ],
)
def test_the_test_script_runs_only_the_whole_suite_in_parallel(checkout, args, command):
    assert set_up(checkout, *args, script="test.sh") == ["venv", f"{PLAIN}[dev]", DYNAMO, command]
