"""Each check by itself, on machines that this one is not."""

import contextlib
import socket
import subprocess
import threading

import pytest

from baton.contract import Lease
from baton.doctor.checks import check_graph
from baton.doctor.child import ChildError, started
from baton.doctor.devices import check_engines, check_gpus
from baton.doctor.discovery import check_discovery
from baton.doctor.libraries import Gpu, Libraries
from baton.doctor.local_part import LocalPart
from baton.doctor.ports import check_ports
from baton.doctor.transfer import BLOCK_BYTES, Timing, judge
from baton.doctor.versions import check_imports, check_versions, requirements
from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.validation import validate_graph
from baton.graph.spec.loader import read_graph
from baton.runtime.addresses import free_port
from baton.runtime.etcd import Etcd
from baton.runtime.ucx import Transport, read_transport
from baton.settings.engine_choice import Installation
from tests.support.graphs import group, unsplit
from tests.support.processes import environment, wait_until
from tests.support.programs import program
from tests.support.rendering import write_graph

H100 = Libraries(cuda="13.0", gpus=(Gpu("H100", 80 * 2**30),))
OLD_DRIVER = Libraries(cuda="13.0", cuda_problem="The NVIDIA driver is too old")
IPC = Transport("cuda_ipc/cuda", "zero-copy")
EMULATED = Transport("tcp/lo", "software emulation")
TABLES = """\
[1.2] [host:7:0]   | remote memory read by ucp_get*(multi) into cuda/GPU0 from cuda/dev[0] |
[1.2] [host:7:0]   +----------+--------------------+---------------+
[1.2] [host:7:0]   |  Range   |    Description     |    Config     |
[1.2] [host:7:0]   |        0 | copy-out           | tcp/lo        |
[1.2] [host:7:0]   |    1..2K | software emulation | tcp/lo        |
[1.2] [host:7:0]   | 2049..8M | zero-copy          | cuda_ipc/cuda |
[1.2] [host:7:0]   | 8388609..inf | rendezvous     | tcp/lo        |
[1.2] [host:7:0]   | remote memory write by ucp_put* from cuda/GPU0 to cuda/dev[0] |
[1.2] [host:7:0]   |   0..inf | software emulation | tcp/eth0      |
[1.2] [host:7:0]   | remote memory read by ucp_get*(multi) into host memory from host |
[1.2] [host:7:0]   |   0..inf | zero-copy          | cma/memory    |
""".splitlines()


def part_of(folder, node=None, **keys):
    graph = read_graph(write_graph(folder, **{"workers": unsplit()} | keys), {})
    return LocalPart.of(validate_graph(graph, None, {}), node)


def statuses(findings):
    return [each.status for each in findings]


def test_the_transport_is_that_of_the_blocks_and_not_of_the_lease_word():
    assert read_transport(TABLES, "cuda", BLOCK_BYTES) == IPC
    assert read_transport(TABLES, "cuda", 2048) == EMULATED
    assert read_transport(TABLES, "host", BLOCK_BYTES) == ("cma/memory", "zero-copy")
    assert read_transport(TABLES[7:], "cuda", BLOCK_BYTES) is None


@pytest.mark.parametrize(
    ("speed", "transport", "environ", "fix"),
    [
        (300, IPC, {}, None),
        (300, None, {}, None),
        (0.46, EMULATED, {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "off"}, "GET_ZCOPY"),
        (0.46, None, {}, "nvidia-smi topo"),
        (3, EMULATED, {"UCX_TLS": "tcp,cuda_copy"}, "cuda_ipc"),
        (3, EMULATED, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "expandable"),
    ],
)
def test_a_gpu_transfer_is_judged_by_its_path_and_its_speed(speed, transport, environ, fix):
    finding = judge("GPU 0 to GPU 0", True, Timing(int(speed * 1e9), [9, 1, 1]), transport, environ)
    assert finding.text.startswith(f"{speed:.2f} GB/s")
    assert finding.status == ("warning" if fix else "ok")
    assert (fix or "") in (finding.fix or "")


async def test_a_child_that_gives_no_answer_says_why():
    async with started("absent", [], environment()) as child:
        with pytest.raises(ChildError) as error:
            await child.receive(Lease)
    assert "status 1" in str(error.value)
    assert "No module named baton.doctor.absent" in str(error.value)


@pytest.mark.parametrize(
    ("listed", "libraries", "needed_by", "status", "words"),
    [
        ([], Libraries(), None, "ok", "on the CPU"),
        ([], Libraries(), "decode-0", "failed", "decode-0 needs one"),
        (["0"], H100, "decode-0", "ok", "1 x H100 (80 GiB)"),
        ([], H100, None, "warning", "would hand out 0"),
        (["0"], Libraries(), None, "warning", "no CUDA build"),
        (["0"], OLD_DRIVER, "decode-0", "failed", "driver is too old"),
    ],
)
def test_a_missing_gpu_fails_only_a_graph_that_needs_it(
    listed, libraries, needed_by, status, words
):
    finding = check_gpus(listed, libraries, needed_by)
    assert (finding.status, finding.fix is None) == (status, status == "ok")
    assert words in finding.text


@pytest.mark.parametrize(
    ("keys", "user"),
    [
        ({}, None),
        ({"gpus": 1}, "w-0"),
        ({"args": {"device": "cuda"}}, "w-0"),
        ({"args": {"engine": "trtllm"}}, "w-0"),
    ],
)
def test_what_needs_a_gpu(tmp_path, keys, user):
    assert part_of(tmp_path, workers={"w": {"role": "decode"} | keys}).gpu_user() == user


def test_a_node_answers_only_for_its_own_part(tmp_path):
    keys = {
        "nodes": {"head": {"address": "127.0.0.1"}, "big": {"address": "127.0.0.2", "gpus": 8}},
        "workers": {"w": {"role": "decode", "node": "big", "gpus": 1}},
    }
    head = part_of(tmp_path, "head", **keys)
    assert (head.gpu_user(), part_of(tmp_path, **keys).gpu_user()) == (None, "w-0")
    assert statuses(check_graph(head, Hardware(1, ()), {})) == ["ok", "note"]
    with pytest.raises(BatonError, match="no node 'bug'"):
        part_of(tmp_path, "bug", **keys)


@pytest.mark.parametrize(
    ("keys", "text", "fix"),
    [
        ({"model": "/no/model"}, "/no/model does not exist", "correct `model`"),
        ({"env": {"MY_TOKEN": "${MY_TOKEN}"}}, "MY_TOKEN is not set", "export it"),
        ({"workers": {"w": {"role": "decode", "args": {"engine": "trtllm"}}}}, "TensorRT", "pip"),
    ],
)
def test_what_the_graph_lacks_here(tmp_path, keys, text, fix):
    [finding] = check_graph(part_of(tmp_path, **keys), Hardware(1, ()), {})
    assert (finding.status, text in finding.text, fix in finding.fix) == ("failed", True, True)


def test_versions_are_held_to_the_projects_own():
    assert "nixl==1.5.1" in requirements()
    wanted = ["nixl==0.1", "absent>=2", "absent-too; extra == 'dev'", "torch>=2"]
    _, *failures = check_versions(wanted)
    assert [each.fix for each in failures] == ["pip install 'nixl==0.1'", "pip install 'absent>=2'"]
    [broken] = check_imports(Libraries({"dynamo._core": "ImportError: GLIBC_2.28"}))
    assert "GLIBC" in broken.text
    assert "ai-dynamo-runtime==1.6.1" in broken.fix


def test_engines():
    assert statuses(check_engines(H100, Installation(version="1.2.1", gpus=1))) == ["ok", "ok"]
    broken = Installation("does not import (libmpi)")
    assert statuses(check_engines(Libraries({"torch": "gone"}), broken)) == ["warning"]


def test_the_ports_of_etcd_and_of_workers_count_too(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, frontend = taken.getsockname()[1], {"port": free_port()}
        etcd = {"port": free_port(), "peer-port": port}
        for keys, name in (
            ({"discovery": {"etcd": etcd}}, "discovery.etcd.peer-port"),
            ({"workers": {"w": group("decode", {"control-port": port})}}, "args.control-port"),
        ):
            findings = check_ports(part_of(tmp_path, frontend=frontend, **keys))
            assert any(name in (each.fix or "") for each in findings)


def test_a_real_etcd_is_asked_at_each_address(tmp_path):
    url, peer, dead = (f"http://127.0.0.1:{free_port()}" for _ in range(3))
    flags = (f"--listen-client-urls={url}", f"--advertise-client-urls={url}")
    command = [program("etcd", "etcd-server"), *flags, f"--listen-peer-urls={peer}"]
    command += ["--heartbeat-interval=10", "--election-timeout=100"]

    def answers():
        with contextlib.suppress(BatonError):
            return Etcd({"ETCD_ENDPOINTS": url}).read("x") == {}

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as etcd:
        try:
            wait_until(answers, "etcd")
            part = part_of(tmp_path, discovery={"etcd": {"address": [url, dead]}})
            assert statuses(check_discovery(part, None, {})) == ["ok", "warning"]
        finally:
            etcd.kill()


def test_an_etcd_to_start_must_be_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    [finding] = check_discovery(part_of(tmp_path, discovery={"etcd": {}}), None, {})
    assert (finding.status, "etcd-server" in finding.fix) == ("failed", True)


def test_a_server_that_is_not_nats_fails(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=lambda: server.accept()[0].close(), daemon=True).start()
        part = part_of(tmp_path, discovery={"nats": f"nats://127.0.0.1:{server.getsockname()[1]}"})
        _, finding = check_discovery(part, None, {})
    assert (finding.status, "is not NATS" in finding.text) == ("failed", True)


def test_an_etcd_that_no_graph_names_is_not_contacted():
    with socket.create_server(("127.0.0.1", 0)) as server:
        environ = {"ETCD_ENDPOINTS": f"http://127.0.0.1:{server.getsockname()[1]}"}
        assert statuses(check_discovery(None, None, environ)) == ["note"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_state_directory_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    [finding] = check_discovery(None, tmp_path / "file/state", {})
    assert (finding.status, "--state-dir" in finding.fix) == ("failed", True)


@pytest.mark.parametrize(
    ("keys", "user"),
    [
        ({"args": {"tensor-parallel-size": 2}}, None),
        ({"args": {"pipeline-parallel-size": 2}}, "w-0"),
        ({"gpus": 2, "args": {"engine": "builtin"}}, "w-0"),
    ],
)
def test_ranks_that_can_run_on_the_cpu_need_no_gpu(tmp_path, keys, user):
    assert part_of(tmp_path, workers={"w": {"role": "decode"} | keys}).gpu_user() == user
