"""Against the entries of a real Dynamo runtime, in files and in a real etcd."""

import asyncio
import shutil
import socket
import subprocess
from types import SimpleNamespace

import pytest

from baton.errors import BatonError
from baton.runtime.addresses import free_port
from baton.runtime.etcd import Etcd
from baton.runtime.listing import DiscoveryLostError, Listing, store_of
from tests.support.processes import Running, wait_until
from tests.support.programs import program

SERVER = """
import asyncio, sys
from dynamo.runtime import DistributedRuntime

async def answer(request, context):
    yield {}

async def main():
    runtime = DistributedRuntime(asyncio.get_running_loop(), sys.argv[1], "tcp", event_plane="zmq")
    endpoints = [runtime.endpoint(f"space.{name}.generate") for name in ("one", "two")]
    print(f"id={endpoints[0].connection_id()};", flush=True)
    await asyncio.gather(*(endpoint.serve_endpoint(answer) for endpoint in endpoints))

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def etcd_url(tmp_path_factory):
    url, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    flags = [f"--{kind}-client-urls={url}" for kind in ("listen", "advertise")]
    flags += [f"--listen-peer-urls={peers}", f"--data-dir={tmp_path_factory.mktemp('etcd')}"]
    command = [program("etcd", "etcd-server"), *flags]

    def answers():
        try:
            return Etcd({"ETCD_ENDPOINTS": url}).read("x") == {}
        except BatonError:
            return False

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(answers, "etcd")
            yield url
        finally:
            process.kill()


@pytest.fixture(params=["file", "etcd"])
def worker(request, tmp_path):
    backend, root = request.param, tmp_path / "discovery"
    (tmp_path / "server.py").write_text(SERVER)
    env = {"DYN_FILE_KV": str(root), "DYN_TCP_RPC_HOST": "127.0.0.1", "PYTHONPATH": tmp_path}
    env["DYN_TCP_RESPONSE_STREAM_HOST"] = "127.0.0.1"
    if backend == "etcd":
        env["ETCD_ENDPOINTS"] = request.getfixturevalue("etcd_url")
    with Running("server", backend, env=env) as server:
        server.wait_for_output("id=")
        worker_id = int(server.output.partition("id=")[2].partition(";")[0])
        store = store_of(backend, worker_id, env)
        wait_until(lambda: len(store.read()) == 2, "both endpoints")
        if backend == "etcd":
            delete, lose = Etcd(env).delete, lambda: Etcd(env).evict(worker_id)
        else:
            delete, lose = (lambda key: (root / key).unlink()), lambda: shutil.rmtree(root)
        yield SimpleNamespace(store=store, delete=delete, lose_for_good=lose)


async def test_lost_entries_return_until_they_are_withdrawn_or_cannot(worker):
    listing, entries = Listing(worker.store, lambda _: None), dict(worker.store.read())
    one, two = sorted(entries)
    await listing.repair()
    for _ in range(2):
        worker.delete(one)
        worker.delete(two)
        await listing.repair()
        assert worker.store.read() == entries

    async with listing.withdrawing("space.one.generate"):
        pass
    worker.delete(one)  # late, as Dynamo deletes those of a publisher
    worker.delete(two)
    await listing.repair()
    assert list(worker.store.read()) == [two]

    worker.lose_for_good()
    with pytest.raises(DiscoveryLostError, match=r"was deleted|lease in etcd has ended"):
        await asyncio.wait_for(listing.keep(), 10)


async def test_a_worker_withdraws_without_waiting_for_a_silent_etcd(monkeypatch):
    monkeypatch.setattr("baton.runtime.etcd._ANSWER_SECONDS", 60)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"ETCD_ENDPOINTS": f"127.0.0.1:{silent.getsockname()[1]}"}
        listing, steps = Listing(store_of("etcd", 1, env), lambda _: None), []
        async with asyncio.timeout(20), listing.withdrawing("space.one.generate"):
            steps.append("withdrawn")
    assert steps == ["withdrawn"]
