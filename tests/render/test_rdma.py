"""`--rdma`: the devices, and the right to lock the memory that is registered with them."""

import os
import subprocess

import pytest

from baton.errors import BatonError
from tests.support.programs import program
from tests.support.rendering import SPANNING, render, write_graph

both_targets = pytest.mark.parametrize("target", ["kubernetes", "dynamo"])

IMAGE_USER = 10001
_MLOCKALL = "import ctypes, sys; sys.exit(ctypes.CDLL(None).mlockall(1))"


def can_lock_memory(context):
    """Under a low limit, with the user and capabilities that a container runtime would set."""
    added = context.get("capabilities", {}).get("add", ())
    capabilities = ",".join(["-all", *(f"+{name.lower()}" for name in added)])
    command = [
        *(program("prlimit", "util-linux"), "--memlock=65536"),
        *(program("setpriv", "util-linux"), f"--bounding-set={capabilities}"),
        f"--reuid={context.get('runAsUser', IMAGE_USER)}",
        *(program("/usr/bin/python3", "python3"), "-c", _MLOCKALL),
    ]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert not ended.stderr
    return ended.returncode == 0


@both_targets
def test_without_the_flag_no_pod_asks_for_a_privilege(target):
    rendered = render("disagg", target)
    assert "securityContext" not in rendered.text
    assert "--rdma" in rendered.notes


@both_targets
@pytest.mark.parametrize(("flag", "count"), [("rdma/ib", "1"), ("rdma/ib=4", "4")])
def test_the_workers_get_the_devices(target, flag, count):
    rendered = render("multimodal", target, f"--rdma={flag}")
    for role in ("encode", "prefill", "decode"):
        [main] = rendered.pods[role]["containers"]
        assert main["resources"]["limits"] == {"nvidia.com/gpu": "1", "rdma/ib": count}
        assert main["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"]}
    assert rendered.text.count("securityContext") == 3
    assert "--rdma" not in rendered.notes


@pytest.mark.skipif(os.getuid() != 0, reason="changing the user needs root")
def test_the_capability_lets_the_worker_lock_memory(tmp_path):
    rendered = render(write_graph(tmp_path, **SPANNING), "dynamo", "--rdma=rdma/ib")
    context = rendered.pods["w"]["containers"][0]["securityContext"]
    assert can_lock_memory(context)
    for needed in context:
        assert not can_lock_memory({key: context[key] for key in context if key != needed})


@pytest.mark.parametrize(
    "flag", ["", "ib", "rdma/ib=0", "rdma/ib=x", "rdma/ib=", "a b/c", "nvidia.com/gpu=2"]
)
def test_what_is_no_device_resource_is_refused(flag):
    with pytest.raises(BatonError, match=r"--rdma: expected .* as in rdma/ib"):
        render("disagg", "kubernetes", f"--rdma={flag}")


def test_a_job_has_its_hosts_devices():
    with pytest.raises(BatonError, match="--rdma goes only with"):
        render("disagg", "slurm", "--rdma=rdma/ib")
