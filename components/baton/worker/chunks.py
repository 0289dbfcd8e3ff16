"""An engine's frames, as the chunks that Dynamo's frontend reads. Pure."""

from collections.abc import Sequence
from typing import Any

from baton.contract import ChoiceFinish, Logprobs
from baton.worker.origins import Origin

Chunk = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it


class ChunkWriter:
    """Writes one request's chunks, and keeps count of its usage."""

    def __init__(self, origin: Origin, resumed_tokens: int = 0, added_tokens: int = 0) -> None:
        self._prompt_tokens = origin.prompt_tokens + added_tokens
        self._cached_tokens = origin.cached_tokens
        self._completion_tokens = resumed_tokens
        self._has_written = False

    def chunk(
        self,
        choice: int,
        token_ids: Sequence[int],
        logprobs: Sequence[Logprobs] | None,
        finish: ChoiceFinish | None,
    ) -> Chunk:
        is_first, self._has_written = not self._has_written, True
        self._completion_tokens += len(token_ids)
        chunk: Chunk = {"token_ids": list(token_ids), "index": choice}
        if logprobs:
            chunk["log_probs"] = [max(entry.chosen, _LEAST_LOGPROB) for entry in logprobs]
            if any(entry.top for entry in logprobs):
                chunk["top_logprobs"] = [_ranked(entry) for entry in logprobs]
        if finish:
            chunk["finish_reason"] = finish
        # The frontend ends a choice by itself at a stop string, and then never reads the last one.
        if is_first or finish:
            chunk["completion_usage"] = self._usage()
        return chunk

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _ranked(entry: Logprobs) -> list[dict[str, Any]]:
    return [
        {"rank": rank, "token_id": token_id, "logprob": max(logprob, _LEAST_LOGPROB)}
        for rank, (token_id, logprob) in enumerate(entry.top, start=1)
    ]
