"""Keeps a worker's entries in Dynamo's discovery, which never writes a lost one again.

With files, any process deletes an entry that has not been touched for 10 s, so the first to wake
from a pause deletes those of all the others. With etcd, the entries end with the worker's lease.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Protocol

from baton.errors import BatonError
from baton.runtime.etcd import ENDPOINTS_VARIABLE, Etcd
from baton.runtime.lifecycle import in_thread
from baton.runtime.locks import PinnedPath

logger = logging.getLogger(__name__)

_DRAFT_PREFIX = ".tmp_"  # Dynamo overlooks such files
# A worker that drains has 2 s to leave, and a silent etcd would take them all.
_WITHDRAW_READ_SECONDS = 0.4


class DiscoveryLostError(BatonError):
    """Only a new process can be listed again."""


class Store(Protocol):
    """One worker's part of discovery. The methods block, and raise `OSError` or `BatonError`."""

    poll_seconds: float

    def read(self) -> dict[str, bytes]: ...

    def write(self, key: str, value: bytes) -> None: ...


class FileStore:
    poll_seconds = 0.2

    def __init__(self, root: Path, worker_id: int) -> None:
        self._root = root
        self._mark = str(worker_id).encode()
        self._folders: dict[Path, PinnedPath] = {}
        self._seen: dict[Path, bytes | None] = {}  # None for the entries of others

    def read(self) -> dict[str, bytes]:
        for folder in self._root.glob("v1/*"):
            if folder not in self._folders and folder.is_dir():
                self._folders[folder] = PinnedPath(folder)
        for folder, pinned in self._folders.items():
            if not pinned.is_unchanged():  # Dynamo would go on watching the folder that is gone
                raise DiscoveryLostError(f"the discovery folder {folder} was deleted")
        seen = {}
        for path in (path for folder in self._folders for path in folder.iterdir()):
            if not path.name.startswith(_DRAFT_PREFIX):
                with contextlib.suppress(FileNotFoundError):
                    seen[path] = self._seen[path] if path in self._seen else self._own(path)
        self._seen = seen
        return {str(path.relative_to(self._root)): value for path, value in seen.items() if value}

    def write(self, key: str, value: bytes) -> None:
        path = self._root / key
        draft = path.with_name(_DRAFT_PREFIX + secrets.token_hex(8))
        try:
            draft.write_bytes(value)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _own(self, path: Path) -> bytes | None:
        value = path.read_bytes()
        return value if self._mark in value else None


class EtcdStore:
    poll_seconds = 1.0

    def __init__(self, etcd: Etcd, worker_id: int) -> None:
        self._etcd = etcd
        self._lease = worker_id
        self._seen: dict[str, bytes] = {}

    def read(self) -> dict[str, bytes]:
        keys = self._etcd.keys_of_lease(self._lease)
        if keys is None:  # Dynamo shuts its runtime down once it finds that out
            raise DiscoveryLostError("its lease in etcd has ended (see ETCD_LEASE_TTL)")
        values = {key: self._seen.get(key) or self._etcd.read(key).get(key) for key in keys}
        self._seen = {key: value for key, value in values.items() if value}
        return self._seen

    def write(self, key: str, value: bytes) -> None:
        self._etcd.put(key, value, self._lease)


def store_of(backend: str, worker_id: int, environ: Mapping[str, str]) -> Store | None:
    """None where Baton cannot look, as in Kubernetes, which lists a pod by its probes."""
    if backend == "file":
        return FileStore(Path(environ["DYN_FILE_KV"]), worker_id)
    if backend == "etcd":
        return EtcdStore(Etcd({ENDPOINTS_VARIABLE: "localhost:2379", **environ}), worker_id)
    return None


class Listing:
    """Every entry that the worker has had should be there, until the worker withdraws it."""

    def __init__(self, store: Store | None, on_change: Callable[[bool], None]) -> None:
        self._has_entries = True
        self._serves_endpoint = True
        self._store = store
        self._on_change = on_change
        self._wanted: dict[str, bytes] = {}
        self._withdrawn: set[str] = set()  # Dynamo deletes some of them in the background
        self._lock = asyncio.Lock()

    @property
    def is_complete(self) -> bool:
        return self._has_entries and self._serves_endpoint

    def set_endpoint_served(self, *, is_served: bool) -> None:
        """For a worker that withdrew its entries for a while, and has failed to return."""
        self._serves_endpoint = is_served
        self._on_change(self.is_complete)

    async def keep(self) -> None:
        """Never returns. Raises `DiscoveryLostError`."""
        while self._store is not None:
            await self.repair()
            await asyncio.sleep(self._store.poll_seconds)
        await asyncio.Event().wait()  # there is no store to watch

    async def repair(self) -> None:
        async with self._lock:
            await self._repair()

    @contextlib.asynccontextmanager
    async def withdrawing(self, endpoint: str) -> AsyncIterator[None]:
        """For the block that takes the endpoint and its publishers out of discovery."""
        # The entries of a publisher name only the component.
        mark = f'"component":"{endpoint.split(".")[1]}"'.encode()
        async with self._lock:
            await self._repair(_WITHDRAW_READ_SECONDS)  # Dynamo cannot withdraw a missing entry
            self._withdrawn.update(key for key, value in self._wanted.items() if mark in value)
            try:
                yield
            finally:
                await self._repair(_WITHDRAW_READ_SECONDS)

    async def _repair(self, read_seconds: float | None = None) -> None:
        if self._store is None:
            return
        try:
            present = await asyncio.wait_for(in_thread(self._store.read), read_seconds)
        except DiscoveryLostError:
            raise
        except (OSError, BatonError) as error:  # proves no loss; frontends keep their lists
            logger.debug("Cannot read discovery: %s", error)
            return
        known = self._wanted | present
        self._wanted = {key: value for key, value in known.items() if key not in self._withdrawn}
        self._withdrawn &= present.keys()
        # The model card goes last: with a card and no instance, the frontend fails every request.
        lost = sorted(self._wanted.keys() - present.keys(), key=lambda key: "v1/mdc/" in key)
        try:
            for key in lost:
                await in_thread(self._store.write, key, self._wanted[key])
        except (OSError, BatonError) as error:
            if self._has_entries:
                logger.error("Discovery has lost this worker, which cannot register: %s", error)
            self._set(has_entries=False)
            return
        if lost:
            logger.warning("Discovery had lost this worker, which has registered again")
        self._set(has_entries=True)

    def _set(self, *, has_entries: bool) -> None:
        if has_entries != self._has_entries:
            self._has_entries = has_entries
            self._on_change(self.is_complete)
