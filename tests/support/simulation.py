"""Engines with no model, thread or NIXL, on a clock that the test moves.

The scheduler, pool, host cache, handoff, lease table and puller are the real ones. A token's
"KV cache" is a checksum of everything up to it, and the next token follows from reading all of them
back through the block table, so any stale, shared or misplaced block changes the answer. Steps,
reads and copies take effect late, as they do on a device.
"""

import random
import zlib
from queue import Queue
from types import SimpleNamespace

import msgspec

from baton.contract import EngineInfo, Layout, Logprobs, Peer
from baton.engines.builtin.core import (
    BlockPool,
    Draft,
    HostCache,
    SampledToken,
    Scheduler,
    SchedulerOutput,
    WatchedPool,
)
from baton.engines.builtin.engine import BuiltinEngine, CopyEnded
from baton.engines.builtin.sampling.processor_builder import LogitsProcessorBuilder
from baton.transfer.lease_words import LeaseWords
from baton.transfer.leases import LeaseTable
from baton.transfer.nixl_agent import NixlError
from baton.transfer.pulls import Puller

VOCAB_SIZE = 12
BLOCK_SIZE = 4
LEASE_SECONDS = 30
TIMEOUT_SECONDS = 10


def _entry(earlier, token_id):
    return zlib.crc32(repr((earlier, token_id)).encode())


def _next_token(entries, choice):
    return _entry(entries, choice) % VOCAB_SIZE


def _score(entries, token_id):
    return Logprobs(-_entry(entries, token_id))


def expected_scores(request):
    if request.sampling.prompt_logprobs is None:
        return None
    entries, scores = [], []
    for token_id in request.prompt:
        scores.append(_score(entries, token_id))
        entries.append(_entry(entries, token_id))
    return tuple(scores[1:])


def expected_tokens(request, choice):
    entries, output = [], []
    for token_id in request.prompt:
        entries.append(_entry(entries, token_id))
    while len(output) < request.stopping.max_tokens:
        output.append(_next_token(entries, choice))
        if output[-1] in request.stopping.stop_token_ids:
            break
        entries.append(_entry(entries, output[-1]))
    return output


class FallibleDrafter:
    """It knows the answers, and gets one token in four wrong."""

    def __init__(self, pick):
        self._pick = pick

    def propose(self, sequence, max_tokens):
        entries, token_ids = [], []
        for token_id in sequence.token_ids:
            entries.append(_entry(entries, token_id))
        for _ in range(max_tokens):
            is_wrong = self._pick.random() < 0.25
            token_ids.append((_next_token(entries, sequence.choice) + is_wrong) % VOCAB_SIZE)
            entries.append(_entry(entries, token_ids[-1]))
        return Draft(token_ids, [self._pick.random()] * max_tokens)


class World:
    def __init__(self, seed, fault_rate=0.0):
        self.random = random.Random(seed)
        self.fault_rate = fault_rate
        self.now = 0.0
        self.nodes = {}

    def faults(self):
        return self.random.random() < self.fault_rate

    def tick(self):
        self.now += 1
        for node in self.nodes.values():
            if self.random.random() < 0.8:
                node.transport.poll()
            node.copier.poll()
            if self.random.random() < 0.8:
                node.turn()


class Node:
    def __init__(
        self,
        world,
        name,
        num_blocks,
        max_batch_size,
        max_num_tokens,
        overlap,
        short_step=None,
        num_host_blocks=0,
    ):
        world.nodes[name] = self
        self.memory = [[None] * BLOCK_SIZE for _ in range(num_blocks)]
        self._inbox, self._asleep, self._last_output = Queue(), False, {}
        self.pool = (WatchedPool if num_host_blocks else BlockPool)(num_blocks, BLOCK_SIZE)
        self.copier = Copier(world, self.memory, num_host_blocks, self._inbox.put)
        self.host = HostCache(self.pool, num_host_blocks, self.copier) if num_host_blocks else None
        self.scheduler = Scheduler(
            self.pool, max_batch_size, max_num_tokens, True, short_step, host_cache=self.host
        )
        self.batches, self.steps = [], []
        self.request_ids = {}  # by sequence id
        self.tokens_per_step = 1
        self.transport = Transport(world, name, self.memory, self._inbox.put)
        layout = Layout("simulated", "checksum", "int", BLOCK_SIZE)
        limits = VOCAB_SIZE, 999, max_batch_size, max_num_tokens, num_blocks
        self.info = EngineInfo(layout, "none", *limits, gives_prompt_logprobs=True)
        self.engine = BuiltinEngine(
            self.info,
            self.scheduler,
            self,
            LogitsProcessorBuilder("checksum"),
            self.transport,
            self._inbox,
            self.batches.append,
            overlap,
        )

    def turn(self):
        """Like the real loop, it sleeps until something arrives, so a lost wake-up hangs."""
        if not (self._asleep and self._inbox.empty()):
            self._asleep = not self.engine.iterate()
            assert not self._asleep or all(each.needs_mask for each in self.scheduler.running)

    def execute(self, step, sequences):
        """It runs a copy of the step that has passed through bytes, as another process would."""
        self.steps.append(step)
        self.request_ids |= {key: seq.group.request.request_id for key, seq in sequences.items()}
        choices = {seq_id: sequence.choice for seq_id, sequence in sequences.items()}
        sent = msgspec.msgpack.decode(msgspec.msgpack.encode(step), type=SchedulerOutput)
        return SimpleNamespace(wait=lambda: self._execute(sent, choices))

    def _execute(self, step, choices):
        self.transport.poll()  # the transfer thread does not wait for a step
        for source, target in step.blocks_to_copy:
            self.memory[target][:] = self.memory[source]
        output, scores = {}, {}
        for scheduled in step.sequences:
            token_ids, blocks = scheduled.token_ids, scheduled.block_table
            if scheduled.input_pending:
                token_ids = [self._last_output[scheduled.seq_id][0].token_id]
            entries = [entry for block in blocks for entry in self.memory[block]][: scheduled.start]
            for position, token_id in enumerate(token_ids, scheduled.start):
                entries.append(_entry(entries, token_id))
                self.memory[blocks[position // BLOCK_SIZE]][position % BLOCK_SIZE] = entries[-1]
            for position, token_id in enumerate(scheduled.scored_ids, scheduled.start + 1):
                token = SampledToken(token_id, _score(entries[:position], token_id))
                scores.setdefault(scheduled.seq_id, []).append(token)
            for end in range(scheduled.end - scheduled.num_logits, scheduled.end):
                for seq_id in (scheduled.seq_id, *scheduled.child_ids):
                    sampled = self._sample(entries[: end + 1], choices[seq_id])
                    output.setdefault(seq_id, []).extend(sampled)
        self._last_output = output
        return output | {seq_id: each + output.get(seq_id, []) for seq_id, each in scores.items()}

    def _sample(self, entries, choice):
        tokens = []
        for _ in range(self.tokens_per_step):
            tokens.append(SampledToken(_next_token(entries, choice)))
            entries.append(_entry(entries, tokens[-1].token_id))
        return tokens


class Copier:
    """Stands in for the host cache's threads. Each copy moves some of its blocks at a time."""

    def __init__(self, world, memory, num_host_blocks, post):
        self._random, self._memory, self._post = world.random, memory, post
        self._host = [None] * num_host_blocks
        self.copies = []

    def start(self, copy, on_done):
        pairs = list(zip(copy.pool_blocks, copy.host_blocks, strict=True))
        self.copies.append(SimpleNamespace(direction=copy.direction, pairs=pairs, on_done=on_done))

    def poll(self):
        for copy in list(self.copies):
            self.advance(copy, self._random.randrange(4))

    def advance(self, copy, num_blocks=999):
        for in_pool, in_host in copy.pairs[:num_blocks]:
            if copy.direction == "stored":
                self._host[in_host] = list(self._memory[in_pool])
            else:
                self._memory[in_pool][:] = self._host[in_host]
        del copy.pairs[:num_blocks]
        if not copy.pairs:
            self.copies.remove(copy)
            self._post(CopyEnded(copy.on_done))


class Transport:
    """Stands in for `TransferAgent` and `NixlAgent`. Notices get lost, and reads stall or fail."""

    pool = SimpleNamespace(block_bytes=1)

    def __init__(self, world, name, memory, post):
        self._world, self._post, self._kept = world, post, {}
        self.memory, self.words, self._pulled = (
            memory,
            LeaseWords(len(memory)),
            LeaseWords(len(memory)),
        )
        self.leases = LeaseTable(Peer(name, b"", "DRAM", 0, 0), self.words, LEASE_SECONDS)
        self._puller = Puller(self, self._pulled, TIMEOUT_SECONDS, post, lambda: world.now)

    def grant(self, blocks):
        return self.leases.grant(blocks, self._world.now)

    def keep(self, lease):
        if not self._world.faults():
            self._kept[lease] = None

    def pull(self, pull):
        self._puller.start(pull)

    def release(self, lease):
        self._kept.pop(lease, None)
        source = self._source(lease.peer)
        if not self._world.faults() and (ended := source.leases.release(lease.word)):
            source._post(ended)

    def poll(self):
        for lease in self._kept:
            self._source(lease.peer).leases.renew(lease.word, self._world.now)
        for ended in self.leases.expire(self._world.now):
            self._post(ended)
        self._puller.poll()

    def read_blocks(self, peer, sources, targets, part):
        def land():
            for source, target in zip(sources, targets, strict=True):
                self.memory[target][:] = self._source(peer).memory[source]

        return self._read(land)

    def read_word(self, peer, source, target):
        def land():
            self._pulled.clear(target)
            assert self._pulled.take(self._source(peer).words.read(source)) == target

        return self._read(land)

    def is_done(self, read):
        if self._world.now < read.due:
            return False
        read.land()
        if self._world.faults():
            raise NixlError("disconnected")
        return True

    def transport(self):
        return None

    def _read(self, land):
        delay = self._world.random.randrange(60 if self._world.faults() else 2)
        return SimpleNamespace(due=self._world.now + delay, land=land)

    def _source(self, peer):
        return self._world.nodes[peer.name].transport
