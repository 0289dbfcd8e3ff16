"""TensorRT-LLM's KV cache events as the contract's."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from baton.contract import BlocksRemoved, BlocksStored, KvEvent
from baton.engines.trtllm.cache_salts import PROBE_SALT, OnEnd, RecentPrompts, is_published

logger = logging.getLogger(__name__)


class _CachedBlocks:
    """The whole blocks in one rank's cache."""

    def __init__(self) -> None:
        self.salts: dict[int, str | None] = {}  # by hash
        self.first_blocks: dict[int, tuple[int, ...]] = {}  # the tokens of those with no parent
        self._hashes_by_first_block: dict[tuple[int, ...], set[int]] = {}

    def add_first_block(self, block_hash: int, token_ids: tuple[int, ...]) -> None:
        self.first_blocks[block_hash] = token_ids
        self._hashes_by_first_block.setdefault(token_ids, set()).add(block_hash)

    def salts_of_first_block(self, token_ids: tuple[int, ...]) -> set[str | None]:
        hashes = self._hashes_by_first_block.get(token_ids, ())
        return {self.salts[block_hash] for block_hash in hashes}

    def remove(self, block_hash: int) -> bool:
        """Return whether the block was published. A partial one is unknown here, and was not."""
        if (token_ids := self.first_blocks.pop(block_hash, None)) is not None:
            self._hashes_by_first_block[token_ids].discard(block_hash)
            if not self._hashes_by_first_block[token_ids]:
                del self._hashes_by_first_block[token_ids]
        return is_published(self.salts.pop(block_hash, PROBE_SALT))


class EventTranslator:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._largest_window = 0
        self._next_ids: dict[int, int] = {}
        self._ranks: defaultdict[int, _CachedBlocks] = defaultdict(_CachedBlocks)
        self._recent = RecentPrompts(block_size)
        # 1.2.1 leaves salts out, and the V2 cache manager always sends null.
        self._engine_names_salts = False

    def expect(
        self, prompt: Sequence[int], cache_salt: str | None, rank: int | None = None
    ) -> OnEnd:
        """Note a request's salt, for the events that leave it out."""
        return self._recent.add(prompt, cache_salt, rank)

    def translate(self, events: Iterable[dict[str, Any]]) -> Iterator[KvEvent]:
        for event in events:
            rank, data = event.get("attention_dp_rank") or 0, event["data"]
            self._check_id(rank, event["event_id"])
            # Each attention window reports its own blocks; only the largest keeps whole prefixes.
            window = event.get("window_size") or 0
            self._largest_window = max(self._largest_window, window)
            if window < self._largest_window:
                continue
            # A move to or from the host cache is an "updated" event, so the block stays routable.
            if data["type"] == "stored":
                yield from self._stored(rank, data)
            elif data["type"] == "removed":
                yield from self._removed(rank, data["block_hashes"])

    def remove_all(self) -> Iterator[BlocksRemoved]:
        """A reset of the engine's cache gives no events of its own. Children go before parents."""
        for rank, cached in self._ranks.items():
            yield from self._removed(rank, list(reversed(cached.salts)))

    def _check_id(self, rank: int, event_id: int) -> None:
        if (lost := event_id - self._next_ids.get(rank, event_id)) > 0:
            logger.warning(
                "%d KV events of rank %d were lost, so the router's picture of this cache is off; "
                "raise kv_cache_config.event_buffer_max_size",
                lost,
                rank,
            )
        self._next_ids[rank] = event_id + 1

    def _stored(self, rank: int, data: dict[str, Any]) -> Iterator[BlocksStored]:
        size, cached = self._block_size, self._ranks[rank]
        if (longest := max((len(block["tokens"]) for block in data["blocks"]), default=0)) > size:
            raise ValueError(f"a KV block has {longest} tokens, but the block size is {size}")
        salt = _named_salt(data)
        if salt is not None:
            self._engine_names_salts = True
        blocks = list(takewhile(self._is_whole_text, data["blocks"]))
        if not blocks:
            return
        hashes = tuple(_signed(block["block_hash"]) for block in blocks)
        token_ids = tuple(token["token_id"] for block in blocks for token in block["tokens"])
        parent = None if data["parent_hash"] is None else _signed(data["parent_hash"])
        if parent is not None:
            # The router could not attach the children of a block that it has never heard of.
            salt = cached.salts.get(parent, PROBE_SALT)
        elif hashes[0] in cached.salts:
            salt = cached.salts[hashes[0]]
        else:
            if not self._engine_names_salts:
                taken = cached.salts_of_first_block(token_ids[:size])
                salt = self._recent.take_salt(token_ids, rank, taken)
            cached.add_first_block(hashes[0], token_ids[:size])
        cached.salts.update(dict.fromkeys(hashes, salt))
        if is_published(salt):
            yield BlocksStored(hashes, token_ids, parent, salt, rank)

    def _is_whole_text(self, block: dict[str, Any]) -> bool:
        """The V2 cache manager puts an image's digest, a string, in place of a token id."""
        tokens = block["tokens"]
        is_whole = len(tokens) == self._block_size
        return is_whole and all(isinstance(token["token_id"], int) for token in tokens)

    def _removed(self, rank: int, block_hashes: Iterable[object]) -> Iterator[BlocksRemoved]:
        hashes = [_signed(block_hash) for block_hash in block_hashes]
        cached = self._ranks[rank]
        for block_hash in cached.first_blocks.keys() & hashes:
            self._recent.record_eviction(cached.first_blocks[block_hash], cached.salts[block_hash])
        if published := tuple(filter(cached.remove, hashes)):
            yield BlocksRemoved(published, rank)


def _named_salt(data: dict[str, Any]) -> str | None:
    holders = (*data["blocks"][:1], data)
    return next((holder["cache_salt"] for holder in holders if holder.get("cache_salt")), None)


def _signed(block_hash: object) -> int:
    if not isinstance(block_hash, int) or not -(2**63) <= block_hash < 2**64:
        raise ValueError(f"the KV block hash {block_hash!r} is not a 64-bit integer")
    return block_hash - 2**64 if block_hash >= 2**63 else block_hash
