"""The embeddings of recent images."""

from collections import OrderedDict
from typing import NamedTuple

import torch

from baton.contract import EncodedImage


class Embedding(NamedTuple):
    image: EncodedImage  # with no lease
    rows: torch.Tensor  # in the host's memory, and never written to


class EmbeddingCache:
    """The least recently used leave first. None is pinned, as requests keep references."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._bytes = 0
        self._entries: OrderedDict[bytes, Embedding] = OrderedDict()

    def get(self, key: bytes) -> Embedding | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, embedding: Embedding) -> None:
        if embedding.rows.nbytes > self._capacity_bytes or embedding.image.key in self._entries:
            return
        self._entries[embedding.image.key] = embedding
        self._bytes += embedding.rows.nbytes
        while self._bytes > self._capacity_bytes:
            self._bytes -= self._entries.popitem(last=False)[1].rows.nbytes

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0
