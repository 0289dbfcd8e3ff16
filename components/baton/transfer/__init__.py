"""Moves KV blocks between engines over NIXL. See docs/handoff.md."""
