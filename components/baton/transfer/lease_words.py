"""A table of 64-bit words at fixed addresses, which NIXL can read and write.

A lease's word is a random number that stays in the table for as long as the lease holds.
"""

import mmap
import os

import numpy as np

WORD_BYTES = 8


class LeaseWords:
    def __init__(self, size: int, descriptor: int | None = None) -> None:
        """Processes that give the same file share the words. Only one of them may change any."""
        if descriptor is None:
            self._words = np.zeros(size, np.uint64)
        else:
            os.ftruncate(descriptor, size * WORD_BYTES)
            self._words = np.frombuffer(mmap.mmap(descriptor, size * WORD_BYTES), np.uint64)
        self.address: int = self._words.ctypes.data
        self.num_bytes = size * WORD_BYTES
        self._unused = list(range(self.address, self.address + self.num_bytes, WORD_BYTES))

    def take(self, value: int = 0) -> int:
        """Put `value` into an unused word, and return that word's address."""
        address = self._unused.pop()
        self._words[self._index(address)] = value
        return address

    def read(self, address: int) -> int:
        return int(self._words[self._index(address)])

    def any(self) -> bool:
        return bool(self._words.any())

    def clear(self, address: int) -> None:
        self._words[self._index(address)] = 0
        self._unused.append(address)

    def _index(self, address: int) -> int:
        return (address - self.address) // WORD_BYTES
