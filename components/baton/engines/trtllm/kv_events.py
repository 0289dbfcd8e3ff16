"""TensorRT-LLM's KV cache events as the contract's."""

import logging
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from baton.contract import BlocksRemoved, BlocksStored, KvEvent

logger = logging.getLogger(__name__)

# The engine caches every prompt. Under this salt nobody finds a probe's, and none is published.
PROBE_SALT = "baton-probe"
# Nor is a prompt with images, whose salt begins like this: the router sees it unexpanded.
IMAGE_SALT = "baton-images-"

_REMEMBERED_PROMPTS = 4096


class EventTranslator:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._largest_window = 0
        self._next_ids: dict[int, int] = {}
        self._salts_by_rank: defaultdict[int, dict[int, str | None]] = defaultdict(dict)
        self._salt_of_first_block: OrderedDict[tuple[int, ...], str | None] = OrderedDict()

    def expect(self, prompt: Sequence[int], cache_salt: str | None) -> None:
        """Note a request's salt, which older releases leave out of their events."""
        first_block = tuple(prompt[: self._block_size])
        self._salt_of_first_block[first_block] = cache_salt
        self._salt_of_first_block.move_to_end(first_block)
        if len(self._salt_of_first_block) > _REMEMBERED_PROMPTS:
            self._salt_of_first_block.popitem(last=False)

    def translate(self, events: Iterable[dict[str, Any]]) -> Iterator[KvEvent]:
        for event in events:
            rank, data = event.get("attention_dp_rank") or 0, event["data"]
            self._check_id(rank, event["event_id"])
            # Each attention window reports its own blocks; only the largest keeps whole prefixes.
            window = event.get("window_size") or 0
            self._largest_window = max(self._largest_window, window)
            if window < self._largest_window:
                continue
            if data["type"] == "stored":
                yield from self._stored(rank, data)
            elif data["type"] == "removed":
                yield from self._removed(rank, data)

    def remove_all(self) -> Iterator[BlocksRemoved]:
        """A reset of the engine's cache gives no events of its own. Children go before parents."""
        for rank, salts in self._salts_by_rank.items():
            yield from self._removed(rank, {"block_hashes": list(reversed(salts))})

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
        size = self._block_size
        if (longest := max((len(block["tokens"]) for block in data["blocks"]), default=0)) > size:
            raise ValueError(f"a KV block has {longest} tokens, but the block size is {size}")
        blocks = list(takewhile(lambda block: len(block["tokens"]) == size, data["blocks"]))
        if not blocks:
            return
        hashes = tuple(_signed(block["block_hash"]) for block in blocks)
        token_ids = tuple(token["token_id"] for block in blocks for token in block["tokens"])
        parent = None if data["parent_hash"] is None else _signed(data["parent_hash"])
        salts = self._salts_by_rank[rank]
        likely = (
            self._salt_of_first_block.get(token_ids[:size]) if parent is None else salts.get(parent)
        )
        salt = blocks[0].get("cache_salt", data.get("cache_salt", likely))
        salts.update(dict.fromkeys(hashes, salt))
        if _is_published(salt):
            yield BlocksStored(hashes, token_ids, parent, salt, rank)

    def _removed(self, rank: int, data: dict[str, Any]) -> Iterator[BlocksRemoved]:
        salts = self._salts_by_rank[rank]
        # A partial block is unknown here, and like a probe's it was never published.
        hashes = map(_signed, data["block_hashes"])
        if published := tuple(h for h in hashes if _is_published(salts.pop(h, PROBE_SALT))):
            yield BlocksRemoved(published, rank)


def _is_published(salt: str | None) -> bool:
    return salt != PROBE_SALT and not (salt or "").startswith(IMAGE_SALT)


def _signed(block_hash: object) -> int:
    if not isinstance(block_hash, int) or not -(2**63) <= block_hash < 2**64:
        raise ValueError(f"the KV block hash {block_hash!r} is not a 64-bit integer")
    return block_hash - 2**64 if block_hash >= 2**63 else block_hash
