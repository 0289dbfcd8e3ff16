"""Handoffs between engines in any processes of this host: a file stands for the held blocks."""

import dataclasses
import itertools
import json
import os
import tempfile
import threading
import time
from pathlib import Path

import zmq

from ..executor.result import Logprob
from .release import LEGACY

_NOT_UTF8 = b"\xff\xfe"


class Transceiver:
    def __init__(self, config, violate, wait):
        self.held = {}  # file: (sequence, deadline)
        self._timeout = (config.kv_transfer_timeout_ms or float("inf")) / 1000
        self._python = not LEGACY and config.transceiver_runtime != "CPP"
        self._violate = violate
        self._folder = tempfile.TemporaryDirectory(prefix="fake-trtllm-")
        self._own_ids = itertools.count(1)
        self._shared_ids = set()
        self._wait = wait
        self._peer_folders = {}
        self._closed = threading.Event()
        if self._python:
            server = zmq.Context.instance().socket(zmq.ROUTER)
            self._endpoint = f"tcp://127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}"
            self._server = threading.Thread(target=self._introduce, args=(server,), daemon=True)
            self._server.start()

    def deadline(self):
        return time.monotonic() + self._timeout

    def offer(self, sequence, entry):
        """Hold a context-only request's blocks, and return its params."""
        params = sequence.handoff
        request_id = next(self._own_ids) if LEGACY else params.disagg_request_id or 0
        if not LEGACY and (not 2**40 <= request_id < 2**63 or request_id in self._shared_ids):
            self._violate(f"disagg_request_id {request_id} is missing, reused or out of range")
        self._shared_ids.add(request_id)
        changes = {"first_gen_tokens": list(sequence.output), "ctx_request_id": request_id}
        if self._python:
            changes |= {"ctx_info_endpoint": self._endpoint, "ctx_dp_rank": sequence.rank}
        else:
            changes["opaque_state"] = _NOT_UTF8 + os.fsencode(self._folder.name)
        if entry is not None and not LEGACY:
            changes["first_gen_log_probs"] = [entry]
        params = dataclasses.replace(params, draft_tokens=[], **changes)
        file = Path(self._folder.name, str(request_id))
        file.write_text(json.dumps([_identity(params, sequence), sequence.prompt_cache.hex()]))
        self.held[file] = sequence, self.deadline()
        return params

    def finished_offers(self):
        """The sequences whose blocks have been pulled, or have waited in vain."""
        for file, (sequence, deadline) in list(self.held.items()):
            if time.monotonic() > deadline:
                file.unlink(missing_ok=True)
            if not file.exists():
                del self.held[file]
                yield sequence

    def receive(self, sequence):
        """The prompt's cache; None if nobody answers. Raises for params that were mangled."""
        params = sequence.handoff
        if not isinstance(params.opaque_state, bytes | None):
            raise TypeError("opaque_state must be bytes")
        for entry in getattr(params, "first_gen_log_probs", None) or ():
            if not all(isinstance(k, int) and isinstance(v, Logprob) for k, v in entry.items()):
                raise TypeError("first_gen_log_probs must map token ids to Logprob")
        if self._python:
            folder = params.ctx_info_endpoint and self._meet(params.ctx_info_endpoint)
        else:
            folder = os.fsdecode((params.opaque_state or b"").removeprefix(_NOT_UTF8))
        if not folder or not params.first_gen_tokens:
            raise TypeError("the params name no context worker or no first token")
        file = Path(folder, str(params.ctx_request_id))
        try:
            identity, cache = json.loads(file.read_text())
        except FileNotFoundError:
            return None
        if identity != _identity(params, sequence):
            self._violate("a pull with another prompt, salt or params than the context request's")
            return None
        file.unlink(missing_ok=True)
        return bytes.fromhex(cache)

    def close(self):
        self._closed.set()
        if self._python:
            self._server.join()
        self._folder.cleanup()

    def _meet(self, endpoint):
        """At first contact the executor's loop waits for the peer's answer, with no limit."""
        if endpoint not in self._peer_folders:
            with zmq.Context.instance().socket(zmq.DEALER) as dealer:
                dealer.linger = 0
                dealer.connect(endpoint)
                dealer.send(b"")
                while not dealer.poll(0):
                    if self._closed.is_set():
                        raise RuntimeError("the engine is shutting down")
                    self._wait(0.002)
                self._peer_folders[endpoint] = os.fsdecode(dealer.recv())
        return self._peer_folders[endpoint]

    def _introduce(self, server):
        with server:
            while not self._closed.is_set():
                if server.poll(20):
                    sender, _ = server.recv_multipart()
                    server.send_multipart([sender, os.fsencode(self._folder.name)])


def _identity(params, sequence):
    names = ("first_gen_tokens", "draft_tokens", "disagg_request_id", "ctx_dp_rank")
    return [sequence.prompt, sequence.salt, *(getattr(params, name, None) for name in names)]
