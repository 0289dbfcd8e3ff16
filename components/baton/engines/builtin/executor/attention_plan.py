"""Divides a step's attention into the pieces of work that the GPU's kernels take.

For exact numerics a sequence's keys are cut into segments at fixed positions. Each segment starts
a softmax of its own, and the segments are merged from left to right. A decode computes them side
by side, as does a short chunk of a long prompt. Other prefills compute one after the other, and all
get the same bits.
"""

import numpy as np
import numpy.typing as npt

from baton.arithmetic import ceil_div

Ints = npt.NDArray[np.int64]

# The nth segment is n times this long. Short ones spread a short decode over the GPU, and long ones
# spare a long prefill most merges.
SEGMENT_STEP = 256
QUERY_TILE_TOKENS = 128

# A step's prefills are split when their tokens are too few to fill the GPU, and their keys so many
# that this outweighs the merge.
MAX_SPLIT_QUERIES, MIN_SPLIT_KEYS = 256, 768
# What the CUDA graphs of such steps, and the memory for the splits' results, have room for.
MAX_SPLIT_STEP_TOKENS, MAX_TILE_SPLITS, MAX_PREFILL_SPLITS = 512, 128, 4096

_SEGMENT_STARTS = (np.arange(4096) * SEGMENT_STEP).cumsum()
_FAST_SPLITS = 64  # about as many as fill a GPU
_FAST_SPLIT_STEP = 128


def split_keys(seq_lens: Ints, table_starts: Ints, exact: bool) -> tuple[Ints, Ints]:
    """Cut the keys of decodes, or of query tiles, into splits, and number these in order.

    Returns a row of (token, table start, first key, end key, number) for each split, the longest
    first, and each decode's first number, followed by the count.
    """
    starts = _SEGMENT_STARTS if exact else _even_starts(seq_lens)
    counts = starts.searchsorted(seq_lens)
    cu_splits = np.concatenate(([0], counts.cumsum()))
    numbers, tokens = np.arange(cu_splits[-1]), np.repeat(np.arange(len(counts)), counts)
    index = numbers - cu_splits[tokens]
    first, end = starts[index], np.minimum(starts[index + 1], seq_lens[tokens])
    splits = np.stack((tokens, table_starts[tokens], first, end, numbers), axis=1)
    return splits[np.argsort(first - end)], cu_splits


def tile_queries(first_token: int, query_lens: Ints, seq_lens: Ints, table_starts: Ints) -> Ints:
    """A row of (first token, tokens, first position, table start) for each tile of the prefills.

    Those that see the most keys come first.
    """
    tiles = []
    for query_len, seq_len, table_start in zip(query_lens, seq_lens, table_starts, strict=True):
        for offset in range(0, query_len, QUERY_TILE_TOKENS):
            size = min(QUERY_TILE_TOKENS, query_len - offset)
            tiles.append((first_token + offset, size, seq_len - query_len + offset, table_start))
        first_token += query_len
    return np.array(sorted(tiles, key=lambda tile: -tile[2]), np.int64).reshape(-1, 4)


def split_tiles(tiles: Ints, num_tokens: int) -> tuple[Ints, Ints] | None:
    """Cut the keys of a step's query tiles into segments, if that is faster.

    Returns a row for each tile and segment, the longest first, and each token's first number as in
    `split_keys`. A row is the tile's, followed by (first key, end key, the number of its first
    token's split, how many splits each of its tokens has).
    """
    if not len(tiles) or num_tokens > MAX_SPLIT_STEP_TOKENS:
        return None
    first_tokens, sizes, positions, table_starts = tiles.T
    if sizes.sum() > MAX_SPLIT_QUERIES or positions.max() < MIN_SPLIT_KEYS:
        return None
    splits, cu_splits = split_keys(positions + sizes, table_starts, exact=True)
    counts = np.diff(cu_splits)
    if len(splits) > MAX_TILE_SPLITS or sizes @ counts > MAX_PREFILL_SPLITS:
        return None
    per_token = np.zeros(num_tokens, np.int64)
    for first_token, size, count in zip(first_tokens, sizes, counts, strict=True):
        per_token[first_token : first_token + size] = count
    first_numbers = np.concatenate(([0], per_token.cumsum()))
    tile, _, first, end, number = splits.T
    number = first_numbers[first_tokens[tile]] + number - cu_splits[tile]
    return np.column_stack((tiles[tile], first, end, number, counts[tile])), first_numbers


def _even_starts(seq_lens: Ints) -> Ints:
    steps = ceil_div(int(seq_lens.sum()), _FAST_SPLITS * _FAST_SPLIT_STEP)
    return np.arange(_FAST_SPLITS + 1) * steps * _FAST_SPLIT_STEP
