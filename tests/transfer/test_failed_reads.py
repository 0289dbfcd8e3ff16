"""Real NIXL over TCP, where a read lands only as its peer is polled: `PullSettled` is the end."""

import contextlib
import multiprocessing
import time

import numpy as np
import pytest

from baton.transfer.events import Pull, PullEnded, PullSettled
from baton.transfer.lease_words import LeaseWords
from baton.transfer.leases import LeaseTable
from baton.transfer.nixl_agent import NixlAgent, PoolMemory
from baton.transfer.pulls import Puller

BLOCKS, BLOCK_BYTES = 16, 4096
EVEN, ODD = tuple(range(0, BLOCKS, 2)), tuple(range(1, BLOCKS, 2))


class Side:
    """The parts of a transfer agent, which move only when the test polls them."""

    def __init__(self, fill):
        self.pool, self.words = np.full((BLOCKS, BLOCK_BYTES), fill, np.uint8), LeaseWords(BLOCKS)
        memory = PoolMemory(self.pool.ctypes.data, BLOCKS, BLOCK_BYTES, "DRAM", 0)
        self.nixl = NixlAgent(memory, [self.words])
        self.lease = LeaseTable(self.nixl.peer, self.words, 60).grant(range(BLOCKS), now=0)
        self.events, self.now = [], 0.0
        self.puller = Puller(self.nixl, self.words, 10, self.events.append, lambda: self.now)

    def poll(self):
        self.nixl.take_notifications()
        self.puller.poll()
        self.nixl.drop_stale_peers(self.now, keep=self.puller.peer_names)

    def pull(self, lease, blocks):
        self.puller.start(Pull(lease, blocks, blocks))

    def kinds(self):
        return [type(event) for event in self.events]

    def connect(self, lease, *others):
        self.pull(lease, (0,))
        poll_until(lambda: PullEnded in self.kinds(), self, *others)
        assert self.events[-1].failure is None
        self.events.clear()
        self.pool[:] = 0

    def words_in_use(self):
        return BLOCKS - 1 - len(self.words._unused)


def poll_until(condition, *sides):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        poll(1, *sides)


def poll(times, *sides):
    for _ in range(times):
        for side in sides:
            side.poll()
        time.sleep(0.001)


def fail(monkeypatch, owner, method, calls=(1,)):
    """The real call is made and then raises, as when NIXL fails after a read's first pieces."""
    real, made = getattr(owner, method), []

    def failing(*args):
        made.append(method)
        result = real(*args)
        if len(made) in calls:
            raise RuntimeError("NIXL_ERR_BACKEND")
        return result

    monkeypatch.setattr(owner, method, failing)


@pytest.fixture(autouse=True)
def over_tcp(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")


@pytest.fixture
def sides():
    prefill, decode = Side(7), Side(0)
    decode.connect(prefill.lease, prefill)
    return prefill, decode


@pytest.mark.parametrize("method", ["transfer", "check_xfer_state"])
@pytest.mark.parametrize("abort_fails", [False, True])
def test_blocks_are_kept_until_a_failed_read_has_landed(
    sides, monkeypatch, caplog, method, abort_fails
):
    import nixl

    prefill, decode = sides
    fail(monkeypatch, decode.nixl._agent, method)
    if abort_fails:
        fail(monkeypatch, nixl.nixl_xfer_handle, "release")
    decode.pull(prefill.lease, EVEN)
    decode.poll()
    assert decode.kinds() == [PullEnded]
    assert "could not be read (NIXL_ERR_BACKEND)" in decode.events[0].failure
    assert ("did not release" in caplog.text) == abort_fails
    decode.now += 1000  # time alone proves nothing
    poll(20, decode)
    assert decode.kinds() == [PullEnded] and not decode.pool.any()

    poll_until(lambda: PullSettled in decode.kinds(), prefill, decode)
    assert decode.pool[EVEN, :].all()  # the error and the abort stopped nothing
    assert decode.kinds() == [PullEnded, PullSettled] and decode.words_in_use() == 0
    decode.events.clear()
    decode.connect(prefill.lease, prefill)


def test_the_landing_place_of_a_failed_word_is_kept(sides, monkeypatch):
    prefill, decode = sides
    fail(monkeypatch, decode.nixl._agent, "transfer", calls=(2,))
    decode.pull(prefill.lease, EVEN)
    poll_until(lambda: decode.events, prefill, decode)
    poll(20, decode)
    assert decode.kinds() == [PullEnded] and decode.words_in_use() == 1
    poll_until(lambda: PullSettled in decode.kinds(), prefill, decode)
    poll(20, prefill, decode)
    assert decode.words_in_use() == 0 and prefill.lease.word not in decode.words._words


def test_a_flush_that_fails_is_tried_again(sides, monkeypatch):
    prefill, decode = sides
    fail(monkeypatch, decode.nixl._agent, "transfer", calls=(1, 2))
    decode.pull(prefill.lease, EVEN)
    poll(20, decode, prefill)
    assert decode.kinds() == [PullEnded]
    decode.now += 1
    poll_until(lambda: PullSettled in decode.kinds(), prefill, decode)
    assert decode.words_in_use() == 0


def test_a_read_that_never_began_settles_at_once(sides):
    prefill, decode = sides
    decode.puller.start(Pull(prefill.lease, (10**6,), (0,)))
    decode.poll()
    assert decode.kinds() == [PullSettled, PullEnded]


def serve_until_told(pipe):
    prefill = Side(7)
    pipe.send(prefill.lease)
    while not pipe.poll(0.001):
        prefill.poll()
    pipe.send(pipe.recv())
    with contextlib.suppress(EOFError):
        pipe.recv()


@pytest.mark.slow
def test_every_pull_from_a_killed_peer_settles(monkeypatch):
    here, there = multiprocessing.Pipe()
    peer = multiprocessing.get_context("spawn").Process(target=serve_until_told, args=(there,))
    peer.start()
    try:
        decode = Side(0)
        assert here.poll(60)
        lease = here.recv()
        decode.connect(lease)
        here.send("stop polling")
        assert here.poll(20)
        fail(monkeypatch, decode.nixl._agent, "transfer")
        for blocks in (ODD[:4], ODD[4:], EVEN):
            decode.pull(lease, blocks)
        poll(20, decode)
        assert decode.kinds() == [PullEnded]
    finally:
        peer.kill()
        peer.join()
    poll_until(lambda: len(decode.events) == 6, decode)
    # The later two's blocks are free before their requests fall back, so a full pool has room.
    for blocks in (ODD[4:], EVEN):
        kinds = [type(event) for event in decode.events if event.pull.local_blocks == blocks]
        assert kinds == [PullSettled, PullEnded]
    decode.events.clear()
    decode.pull(lease, EVEN)
    poll_until(lambda: PullSettled in decode.kinds(), decode)
    assert decode.words_in_use() == 0 and not decode.nixl._known_peers
