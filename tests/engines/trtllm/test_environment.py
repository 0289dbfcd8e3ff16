"""What lets the engine spawn its ranks under Open MPI 5."""

import os
import shutil
import subprocess
from unittest import mock

import pytest

from baton.engines.trtllm.environment import environment_defaults
from tests.support.programs import program

POD = "disagg-decode-7d9f8c6b5d-x2v4k.workers.production.svc"
ROOT_CONSENT = {"PRTE_ALLOW_RUN_AS_ROOT": "1", "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

# TensorRT-LLM starts its ranks with this call, even when there is only one.
SPAWN = """
import sys
from mpi4py import MPI
rank = "from mpi4py import MPI; p = MPI.Comm.Get_parent(); p.send('up', 0); p.Disconnect()"
ranks = MPI.COMM_SELF.Spawn(sys.executable, ["-c", rank], 2)
print(ranks.recv(source=0), ranks.recv(source=1))
ranks.Disconnect()
"""


def added(environ, host=POD, user=0):
    with (
        mock.patch("socket.gethostname", return_value=host),
        mock.patch("os.geteuid", return_value=user),
    ):
        return environment_defaults(environ, {"telemetry_config": {"disabled": False}})


@pytest.fixture
def open_mpi_5(tmp_path):
    (tmp_path / "prte").touch(0o755)
    return {"PATH": str(tmp_path)}


def test_root_may_spawn_ranks_and_they_need_no_ucx(open_mpi_5):
    local = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl_tcp_if_include": "lo"}
    assert added(open_mpi_5, "short", user=1000) == local
    assert added(open_mpi_5, "short") == local | ROOT_CONSENT
    assert added({"PRTE_PREFIX": "/opt/hpcx/ompi5"}, "short") == local | ROOT_CONSENT


def test_each_long_host_name_gets_a_short_one_of_its_own(open_mpi_5):
    assert "PMIX_HOSTNAME" not in added(open_mpi_5, "h" * 30)
    names = {added(open_mpi_5, host)["PMIX_HOSTNAME"] for host in ("h" * 31, POD + "a", POD + "b")}
    assert len(names) == 3 and max(map(len, names)) <= 30


def test_the_users_own_choices_stand(open_mpi_5):
    own = {"OMPI_MCA_pml": "ucx", "PMIX_HOSTNAME": "mine", "OMPI_MCA_btl_tcp_if_exclude": "eth1"}
    assert added(open_mpi_5 | own) == ROOT_CONSENT


@pytest.mark.parametrize("launched", ["PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"])
def test_a_rank_of_a_launched_job_keeps_to_the_jobs_settings(open_mpi_5, launched):
    assert added(open_mpi_5 | {launched: "0"}) == {}


def test_another_mpi_is_left_alone(tmp_path):
    assert added({"PATH": str(tmp_path)}) == {}


def test_open_mpi_5_spawns_ranks_as_root_in_a_pod():
    """It needs `prte`, and a `python3` with mpi4py, on the PATH. NVIDIA's image has both."""
    python = shutil.which("python3")
    if not shutil.which("prte") or subprocess.run([python, "-c", "import mpi4py"]).returncode:
        pytest.skip("Open MPI 5 and mpi4py are not installed")
    if os.geteuid():
        pytest.skip("namespaces need root")
    program("ip", "iproute2")
    pod = f'ip link set lo up && hostname {POD} && exec "$@"'
    command = ["unshare", "--uts", "--net", "sh", "-c", pod, "sh", python, "-c", SPAWN]
    environ = {**os.environ, **added(os.environ)}
    result = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=60)
    assert "up up" in result.stdout, result.stderr
