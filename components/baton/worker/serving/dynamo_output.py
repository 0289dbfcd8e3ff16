"""An engine's frames, as the outputs that Dynamo's frontend reads. Pure."""

from collections.abc import Sequence
from typing import Any

from baton.contract import Choice, Logprobs, Request, Tokens
from baton.worker.serving.migration_table import OriginalPrompt

DynamoOutput = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it


class OutputBuilder:
    """Builds one request's outputs, and keeps count of its usage."""

    def __init__(self, request: Request, original: OriginalPrompt, added_tokens: int = 0) -> None:
        self._prompt = request.prompt
        self._prompt_tokens = original.prompt_tokens + added_tokens
        self._cached_tokens = original.cached_tokens
        self._completion_tokens = request.resumed_tokens
        self._has_written = False
        self._engine_data: dict[int, dict[str, Any]] = {}  # by choice

    def build(self, choice: int, tokens: Tokens | Choice) -> DynamoOutput:
        is_first, self._has_written = not self._has_written, True
        self._completion_tokens += len(tokens.token_ids)
        output: DynamoOutput = {"token_ids": list(tokens.token_ids), "index": choice}
        if logprobs := tokens.logprobs:
            output["log_probs"] = [max(entry.chosen, _LEAST_LOGPROB) for entry in logprobs]
            if any(entry.top for entry in logprobs):
                output["top_logprobs"] = [_ranked(entry) for entry in logprobs]
        # Prompt logprobs go out twice. A chat takes them from the first output, which a stop string
        # cannot cut off, and the frontend fills `nvext` from the last output alone.
        if tokens.prompt_logprobs is not None:
            positions = _prompt_positions(self._prompt, tokens.prompt_logprobs)
            output["engine_data"] = self._engine_data[choice] = {"prompt_logprobs": positions}
        if tokens.finish:
            output["finish_reason"] = tokens.finish
            if tokens.stop_reason is not None:
                output["stop_reason"] = tokens.stop_reason
            if choice in self._engine_data:
                output["engine_data"] = self._engine_data.pop(choice)
        # The frontend ends a choice by itself at a stop string, and never reads its last output.
        if is_first or tokens.finish:
            output["completion_usage"] = self._usage()
        return output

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


def _prompt_positions(prompt: Sequence[int], entries: Sequence[Logprobs]) -> list[Any]:
    """For each token, its own logprob and the likeliest ones by token id. The first has none."""
    positions: list[Any] = [None]
    for token_id, entry in zip(prompt[1:], entries, strict=False):
        position = {str(token_id): _prompt_logprob(entry.chosen, entry.rank)}
        for rank, (other_id, logprob) in enumerate(entry.top, start=1):
            position[str(other_id)] = _prompt_logprob(logprob, rank)
        positions.append(position)
    return positions


def _prompt_logprob(logprob: float, rank: int | None) -> dict[str, Any]:
    return {"logprob": max(logprob, _LEAST_LOGPROB), "rank": rank}
