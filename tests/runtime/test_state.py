import json
import logging
import os
import stat
import subprocess
import sys

import pytest

from baton.errors import BatonError
from baton.runtime.environment import dynamo_defaults, prepare_dynamo
from baton.runtime.logs import log_level
from baton.runtime.members import forget_dead, live_members
from baton.runtime.state import StateDir
from baton.settings.runtime import RuntimeSettings

MEMBER = """
import pathlib, sys
from baton.runtime.members import Membership
from baton.runtime.state import StateDir
Membership(StateDir(pathlib.Path(sys.argv[1])), "decode").update(worker_id=2**63 + 12345)
print(flush=True)
sys.stdin.read()
"""


def test_folders_are_private_even_if_they_existed(tmp_path):
    (tmp_path / "discovery").mkdir(0o755)
    state_dir = StateDir(tmp_path)
    for folder in (state_dir.discovery, state_dir.members):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_link_in_place_of_a_folder_is_refused(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "discovery").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(BatonError, match="is a link"):
        _ = StateDir(tmp_path).discovery


def test_a_file_in_place_of_the_directory_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BatonError, match="--state-dir"):
        _ = StateDir(tmp_path / "file").members


@pytest.mark.parametrize("name", ["x" * 120, "a, b; c"])
def test_sockets_move_out_of_a_path_that_cannot_hold_them(tmp_path, name):
    sockets, other = StateDir(tmp_path / name).sockets, StateDir(tmp_path / f"{name}2").sockets
    assert len(str(sockets)) < 90
    assert " " not in str(sockets)
    assert sockets != other
    sockets.rmdir()
    other.rmdir()


def test_a_killed_worker_leaves_discovery_and_a_live_one_stays(tmp_path):
    state_dir = StateDir(tmp_path)
    bucket = state_dir.discovery / "v1" / "instances"
    bucket.mkdir(parents=True)
    (bucket / "its").write_text(json.dumps({"instance_id": 2**63 + 12345}))
    (bucket / "another").write_text(json.dumps({"instance_id": 7}))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", MEMBER, tmp_path], **pipes) as worker:
        worker.stdout.readline()
        forget_dead(state_dir)
        assert [member.pid for member in live_members(state_dir)] == [worker.pid]
        assert (bucket / "its").exists()
        worker.kill()
    assert live_members(state_dir) == []
    forget_dead(state_dir)
    assert [entry.name for entry in bucket.iterdir()] == ["another"]
    assert list(state_dir.members.iterdir()) == []


def test_dynamos_own_variables_win_and_an_empty_one_is_unset(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"DYN_TCP_RPC_HOST": "127.0.0.2", "DYN_SYSTEM_HOST": ""})
    prepare_dynamo(RuntimeSettings(), StateDir(tmp_path), {})
    assert os.environ["DYN_TCP_RPC_HOST"] == "127.0.0.2"
    assert os.environ["DYN_SYSTEM_HOST"] == "127.0.0.1"


def test_a_cluster_gets_no_single_host_defaults(tmp_path):
    defaults = dynamo_defaults(RuntimeSettings(discovery_backend="etcd"), StateDir(tmp_path))
    assert not {"DYN_TCP_RPC_HOST", "DYN_ZMQ_BROKER_URL", "DYN_FILE_KV"} & set(defaults)


@pytest.mark.parametrize(
    ("text", "level"),
    [("", logging.INFO), ("hyper=error,DEBUG", logging.DEBUG), ("a=debug", logging.INFO)],
)
def test_the_bare_level_of_dyn_log_is_batons(text, level):
    assert log_level(text) == level
