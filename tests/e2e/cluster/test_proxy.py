"""With a proxy in the environment, the traffic between nodes still goes direct."""

import asyncio
import contextlib
import os
from pathlib import Path

from baton.graph.plan.launch import Launch
from baton.runtime.binding import HOST_VARIABLES
from baton.runtime.fetch import fetch
from baton.runtime.process import Process
from tests.support.hosts import refusing_proxy
from tests.support.networks import ADDRESSES
from tests.support.processes import wait_until
from tests.support.programs import program
from tests.support.toy_worker import toy_frontend, toy_workers


def test_a_frontend_fetches_the_tokenizer_from_another_node(network, tmp_path, tiny_model):
    with contextlib.ExitStack() as stack:
        with network.on("decode"):
            own = dict.fromkeys(HOST_VARIABLES, ADDRESSES["decode"])
            stack.enter_context(toy_workers(tmp_path, tiny_model, env=own))
        with network.on("head"), refusing_proxy() as (variables, targets):
            sent = network.link_bytes("decode")[1]
            # Dynamo keeps the tokenizers that it has seen under the home directory.
            with toy_frontend(tmp_path, env=variables | {"HOME": tmp_path}):
                sent = network.link_bytes("decode")[1] - sent
    assert targets == []
    assert sent > Path(tiny_model, "tokenizer.json").stat().st_size


def test_etcd_reaches_itself(network, tmp_path):
    """Its JSON routes are a client of its gRPC ones, at the node's address."""
    url, peers = f"http://{ADDRESSES['head']}:2379", "http://127.0.0.1:2380"
    flags = (f"--listen-client-urls={url}", f"--advertise-client-urls={url}")
    flags += (f"--data-dir={tmp_path / 'etcd'}", f"--listen-peer-urls={peers}")
    flags += (f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=default={peers}")

    def status():
        with contextlib.suppress(OSError):
            return fetch(f"{url}/v3/kv/range", 5, '{"key": "YQ=="}')[0]

    async def ask(variables):
        etcd = program("etcd", "etcd-server")
        launch = Launch("etcd", "etcd", "", flags, {}, "never", 0, program=etcd)
        process = await Process.start(launch.command, launch.environ(os.environ | variables), print)
        try:
            return wait_until(status, "etcd's answer")
        finally:
            process.kill()
            await process.wait()

    with network.on("head"), refusing_proxy() as (variables, targets):
        assert (asyncio.run(ask(variables)), targets) == (200, [])
