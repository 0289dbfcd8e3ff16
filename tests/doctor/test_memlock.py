"""The locked-memory limit, on machines with and without RDMA devices."""

import resource

import pytest

from baton.doctor.memlock import check_memlock

HOST, ROOTLESS = "         0          0 4294967295\n", "0 1000 1\n"
DOCKER, WITH_IPC_LOCK = "00000000a80425fb", "00000000a80465fb"
SMALL, UNLIMITED = 64 * 1024, resource.RLIM_INFINITY


@pytest.mark.parametrize(
    ("devices", "limit", "capabilities", "users", "status", "words"),
    [
        ([], SMALL, DOCKER, HOST, "ok", "no RDMA device"),
        (["uverbs0", "uverbs1", "rdma_cm"], SMALL, DOCKER, HOST, "warning", "2 RDMA devices"),
        (["uverbs0"], UNLIMITED, DOCKER, HOST, "ok", "no limit"),
        (["uverbs0"], SMALL, WITH_IPC_LOCK, HOST, "ok", "CAP_IPC_LOCK lifts"),
        (["uverbs0"], SMALL, WITH_IPC_LOCK, ROOTLESS, "warning", "only 64 KiB"),
    ],
)
def test_the_limit_matters_only_with_rdma_and_without_the_capability(
    tmp_path, monkeypatch, devices, limit, capabilities, users, status, words
):
    files = {f"dev/infiniband/{name}": "" for name in devices}
    files["proc/self/status"] = f"CapPrm:\t{WITH_IPC_LOCK}\nCapEff:\t{capabilities}\n"
    files["proc/self/uid_map"] = users
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    # No test could raise the real limit without privileges.
    monkeypatch.setattr(resource, "getrlimit", {resource.RLIMIT_MEMLOCK: (limit, UNLIMITED)}.get)
    finding = check_memlock(tmp_path)
    assert (finding.status, words in finding.text) == (status, True)
    assert ("ulimit -l" in (finding.fix or "")) == (status == "warning")
