"""Where a sequence's KV cache can come from, other than being computed, and what it adds there."""

from typing import NamedTuple

from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.host_cache import HostCache
from baton.engines.builtin.core.kv_source import KVSource
from baton.engines.builtin.core.sequence import Sequence, SequenceGroup


class Load(NamedTuple):
    source: KVSource
    start: int
    end: int


class Match(NamedTuple):
    blocks: list[int]  # those that the pool has
    loads: list[Load]  # one after the other, from where the blocks end
    num_cached_tokens: int  # in either tier
    num_tokens: int  # with all the loads


class PrefixCache:
    def __init__(self, pool: BlockPool, enabled: bool, host_cache: HostCache | None) -> None:
        self.sources: list[KVSource] = []  # the first that matches adds to what the tiers have
        self._pool = pool
        self._enabled = enabled
        self._host_cache = host_cache

    def match(self, sequence: Sequence) -> Match:
        group, size = sequence.group, self._pool.block_size
        # A position is computed if its logits are needed, as those of the last one always are.
        last = len(sequence.token_ids) - 1
        first_needed = len(group.prompt_logprobs) if group.needs_prompt_logits else last
        num_reusable = first_needed // size if self._is_used_by(group) else 0
        blocks = self._pool.find_prefix(sequence.block_hashes(0, num_reusable, size))
        end, loads = len(blocks) * size, []
        if group.needs_prompt_logits:  # a source supplies KV cache, but no logits
            return Match(blocks, [], end, end)
        host_cache = self._host_cache if self._is_used_by(group) else None
        if host_cache is not None and (count := host_cache.num_matched_tokens(sequence, end)):
            loads.append(Load(host_cache, end, end + count))
            end += count
        for source in self.sources:
            if (count := source.num_matched_tokens(sequence, end)) is not None:
                return Match(blocks, [*loads, Load(source, end, end + count)], end, end + count)
        return Match(blocks, loads, end, end)

    def count_uncached(self, sequence: Sequence) -> int:
        return len(sequence.token_ids) - self.match(sequence).num_tokens

    def add_full_blocks(self, sequence: Sequence) -> None:
        """Accepted drafts are computed before they are appended, so their blocks come later."""
        group, size = sequence.group, self._pool.block_size
        start = sequence.num_cached_blocks
        end = min(sequence.num_computed_tokens, len(sequence.token_ids)) // size
        if start >= end or not self._is_used_by(group):
            return
        num_published = None
        if group.images:
            # The router sees prompts unexpanded, so it would misread an image's blocks.
            num_published = max(group.images[0].start // size - start, 0)
        self._pool.cache_full_blocks(
            sequence.block_table[start:end],
            sequence.block_hashes(start, end, size),
            sequence.token_ids[start * size : end * size],
            sequence.block_hashes(start - 1, start, size)[0] if start else None,
            group.request.cache_salt,
            num_published,
        )
        sequence.num_cached_blocks = end

    def _is_used_by(self, group: SequenceGroup) -> bool:
        return self._enabled and not group.request.probe
