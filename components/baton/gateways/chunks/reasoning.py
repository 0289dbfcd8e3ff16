"""Leaves the reasoning out of a chat's answer, for `include_reasoning: false`. Pure."""

from baton.gateways.chunks.mender import Chunk, Mender


def _drop_reasoning(chunk: Chunk) -> None:
    for choice in chunk["choices"]:
        (choice.get("delta") or choice.get("message") or {}).pop("reasoning_content", None)


WITHOUT_REASONING = Mender(b'"reasoning_content"', _drop_reasoning)
