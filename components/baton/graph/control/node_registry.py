"""How a graph's nodes find each other: each keeps a record in etcd, and reads the others'."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

import msgspec

from baton.errors import BatonError
from baton.graph.control.nodes import (
    ANSWER_SECONDS,
    NodeStatus,
    fetch_statuses,
    write_known_nodes,
)
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.supervisor.console import Console
from baton.runtime.control import TOKEN_VARIABLE, control_token, keep_token
from baton.runtime.etcd import Etcd
from baton.runtime.lifecycle import in_thread
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.5
_EVICT_SECONDS = 0.2
_RETRY_SECONDS = 0.1
_FIRST_NOTICE_SECONDS = 2
_PROGRESS_SECONDS = 10


class NodeRegistry:
    """A record has no lease: that of a node which died stays, and shows it as unreachable."""

    def __init__(
        self, plan: LaunchPlan, environ: Mapping[str, str], state_dir: StateDir, console: Console
    ) -> None:
        self.nodes: list[NodeStatus] = []
        self._own = plan.node_name or ""
        self._node_names = list(plan.graph.nodes)
        self._environ = environ
        etcd = plan.graph.discovery.etcd
        self._uses_etcd = etcd is not None
        self._owns_etcd = etcd is not None and etcd.started
        self._prefix = f"baton/{plan.frontend.namespace}/"
        self._state_dir = state_dir
        self._console = console
        self._has_joined = False

    @property
    def _etcd(self) -> Etcd:
        return Etcd(self._environ)

    @property
    def others(self) -> list[NodeStatus]:
        return [node for node in self.nodes if node.name != self._own]

    async def until_reachable(self) -> None:
        due = time.monotonic() + _FIRST_NOTICE_SECONDS
        while self._uses_etcd:
            try:
                await in_thread(self._read)
            except BatonError as error:
                if time.monotonic() >= due:
                    due = time.monotonic() + _PROGRESS_SECONDS
                    self._console.log(f"Waiting for {error}")
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                return

    async def join(self) -> list[NodeStatus]:
        """Adopt the graph's control token. Return the nodes that run already."""
        await self.until_reachable()
        token = control_token(self._state_dir)
        if not os.environ.get(TOKEN_VARIABLE, "").strip():
            token = await in_thread(self._agree_on, token)
        keep_token(self._state_dir, token)
        nodes = await in_thread(fetch_statuses, self._state_dir, await in_thread(self._read))
        running = [node for node in nodes if node.is_reachable]
        for node in running:
            if node.name == self._own:
                raise BatonError(
                    f"the node {self._own} runs already, at {node.url}; stop it, or give this "
                    "graph another etcd or DYN_NAMESPACE"
                )
        return running

    async def keep_current(
        self, own: Callable[[], NodeStatus], on_reset: Callable[[], None]
    ) -> None:
        self._has_joined = True
        while True:
            with contextlib.suppress(BatonError, OSError):  # keep the last list until etcd is back
                nodes = await in_thread(self._read)
                if self._owns_etcd and self._is_among(self.nodes) and not self._is_among(nodes):
                    self.nodes = nodes
                    on_reset()
                self.nodes = nodes if own() in nodes else await in_thread(self._publish, own())
                cluster = f"{self._etcd.urls[0]}/{self._prefix}"
                write_known_nodes(self._state_dir, self._own, cluster, self.nodes)
            await asyncio.sleep(_POLL_SECONDS)

    async def evict_dead_workers(self) -> None:
        """The workers of a killed supervisor die with it, so another node must unlist them."""
        evicted: set[int] = set()
        while True:
            await asyncio.sleep(_EVICT_SECONDS)
            others = [node for node in self.others if not node.is_stopping]
            verdicts = await asyncio.gather(*map(_is_dead, others))
            for node in itertools.compress(others, verdicts):
                for member in node.members:
                    if member.group and member.worker_id and member.worker_id not in evicted:
                        evicted.add(member.worker_id)
                        self._console.error(f"{member.name} is gone, with {node.title}")
                        with contextlib.suppress(BatonError):  # its lease has ended, or soon will
                            await in_thread(self._etcd.evict, member.worker_id)

    async def leave(self) -> None:
        if self._has_joined:
            self._has_joined = False
            with contextlib.suppress(BatonError):
                await in_thread(self._etcd.delete, self._key(self._own))

    def _agree_on(self, token: str) -> str:
        return self._etcd.put_first(f"{self._prefix}token", token.encode()).decode()

    def _is_among(self, nodes: list[NodeStatus]) -> bool:
        return any(node.name == self._own for node in nodes)

    def _publish(self, own: NodeStatus) -> list[NodeStatus]:
        if self._has_joined:
            if not os.environ.get(TOKEN_VARIABLE, "").strip():  # a new etcd lacks the token
                self._agree_on(control_token(self._state_dir))
            self._etcd.put(self._key(self._own), msgspec.json.encode(own))
        return self._read()

    def _read(self) -> list[NodeStatus]:
        records = self._etcd.read(self._key(""))
        keys = (key for key in map(self._key, self._node_names) if key in records)
        return [msgspec.json.decode(records[key], type=NodeStatus) for key in keys]

    def _key(self, node: str) -> str:
        return f"{self._prefix}nodes/{node}"


async def _is_dead(node: NodeStatus) -> bool:
    """Only a refused connection proves it. A silent node may serve until its leases end."""
    url = urlsplit(node.url)
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            _, writer = await asyncio.open_connection(url.hostname, url.port)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False
