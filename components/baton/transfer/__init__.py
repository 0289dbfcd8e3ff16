"""Moves KV blocks and image embeddings between engines over NIXL. See docs/architecture.md."""
