"""One rank's KV cache: how many blocks are in use, which are reusable, and its events."""

import hashlib
import itertools

from .release import LEGACY

_SMALL_WINDOW = 4


class Pool:
    def __init__(self, size, config, window, rank, events, vocab_size):
        self.size = size
        self.block_size = config.tokens_per_block
        self.used = 0
        self._reuses = config.enable_block_reuse
        self._is_v2 = getattr(config, "use_kv_cache_manager_v2", False) is True
        self._vocab_size = vocab_size
        self._window = window
        self._rank = rank
        self._events = events
        self._event_ids = itertools.count()
        self._reusable = {}  # hashes, least recently used first
        for each in (_SMALL_WINDOW, window):
            self._report({"type": "created", "num_blocks_per_cache_level": [size, 0]}, each)

    def blocks_for(self, tokens):
        return -(-tokens // self.block_size)

    def cached_tokens(self, prompt, salt):
        blocks = self._blocks(prompt[:-1], salt)
        hits = itertools.takewhile(lambda block: block[0] in self._reusable, blocks)
        return sum(len(tokens) for _, tokens in hits if len(tokens) == self.block_size)

    def store(self, context, salt):
        """The last block may be partial."""
        if not self._reuses:
            return
        blocks = list(self._blocks(context, salt))
        known = list(itertools.takewhile(lambda block: block[0] in self._reusable, blocks))
        if fresh := blocks[len(known) :]:
            parent = known[-1][0] if known else None
            described = [self._describe(block_hash, tokens, salt) for block_hash, tokens in fresh]
            self._report({"type": "stored", "parent_hash": parent, "blocks": described})
            local = [block | {"block_hash": block["block_hash"] ^ 1} for block in described]
            self._report({"type": "stored", "parent_hash": None, "blocks": local}, _SMALL_WINDOW)
            self._report({"type": "updated", "block_hash": fresh[0][0], "priority": 35})
        for block_hash, _ in reversed(blocks):  # leaves go first
            self._reusable.pop(block_hash, None)
            self._reusable[block_hash] = None
        if evicted := list(self._reusable)[: -self.size]:
            self._reusable = dict.fromkeys(list(self._reusable)[len(evicted) :])
            self._report({"type": "removed", "block_hashes": evicted})

    def _blocks(self, context, salt):
        block_hash = salt
        for start in range(0, len(context), self.block_size):
            tokens = list(context[start : start + self.block_size])
            digest = hashlib.blake2b(repr((block_hash, tokens)).encode(), digest_size=8).digest()
            block_hash = int.from_bytes(digest)  # unsigned
            yield block_hash, tokens

    def _report(self, data, window=None):
        if self._reuses:
            event = {"event_id": next(self._event_ids), "window_size": window or self._window}
            rank = {} if self._rank is None else {"attention_dp_rank": self._rank}
            self._events.append(event | rank | {"data": data})

    def _describe(self, block_hash, tokens, salt):
        """The V2 manager names no salt, and puts an image's digest in place of a token id."""
        if self._is_v2:
            salt, tokens = None, ["ab" * 32 if t >= self._vocab_size else t for t in tokens]
        unique = [{"type": "unique_token", "token_id": t, "token_extra_id": 0} for t in tokens]
        block = {"type": "stored_block", "block_hash": block_hash, "tokens": unique}
        return block | {"cache_level": 0} | ({} if LEGACY else {"cache_salt": salt})
