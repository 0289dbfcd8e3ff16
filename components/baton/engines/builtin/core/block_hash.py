"""A full block's name, which stands for its tokens and all that came before them."""

import hashlib
from array import array
from collections.abc import Sequence

BlockHash = bytes


def root_hash(cache_salt: str | None) -> BlockHash:
    return hashlib.sha256((cache_salt or "").encode(errors="surrogatepass")).digest()


def hash_block(parent: BlockHash, token_ids: Sequence[int], images: bytes = b"") -> BlockHash:
    """The hash is cryptographic, so that no client can make two prompts collide."""
    return hashlib.sha256(parent + array("i", token_ids).tobytes() + images).digest()


def event_hash(block_hash: BlockHash) -> int:
    return int.from_bytes(block_hash[:8], signed=True)
