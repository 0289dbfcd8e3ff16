"""An engine's frames, as the outputs that Dynamo's frontend reads. Pure."""

from typing import Any

from baton.contract import Choice, Logprobs, Request, Tokens
from baton.runtime.prompt_data import PromptData
from baton.worker.serving.migration_table import OriginalPrompt

DynamoOutput = dict[str, Any]

LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it


class OutputBuilder:
    """Builds one request's outputs, and keeps count of its usage."""

    def __init__(
        self, request: Request, original: OriginalPrompt, added_tokens: int, prompt_data: PromptData
    ) -> None:
        self._prompt_data = prompt_data
        self._prompt_tokens = original.prompt_tokens + added_tokens
        self._cached_tokens = original.cached_tokens
        self._completion_tokens = request.resumed_tokens
        self._begun_choices: set[int] = set()

    def build(self, choice: int, tokens: Tokens | Choice) -> DynamoOutput:
        is_first, begins_choice = not self._begun_choices, choice not in self._begun_choices
        self._begun_choices.add(choice)
        self._completion_tokens += len(tokens.token_ids)
        output: DynamoOutput = {"token_ids": list(tokens.token_ids), "index": choice}
        if logprobs := tokens.logprobs:
            output["log_probs"] = [max(entry.chosen, LEAST_LOGPROB) for entry in logprobs]
            if any(entry.top for entry in logprobs):
                output["top_logprobs"] = [_ranked(entry) for entry in logprobs]
        # Prompt logprobs go out twice. A chat takes them from the first output, which a stop string
        # cannot cut off, and the frontend fills `nvext` from the last output alone.
        if self._prompt_data and (begins_choice or tokens.finish):
            output["engine_data"] = self._prompt_data
        if tokens.finish:
            output["finish_reason"] = tokens.finish
            if tokens.stop_reason is not None:
                output["stop_reason"] = tokens.stop_reason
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
        {"rank": rank, "token_id": token_id, "logprob": max(logprob, LEAST_LOGPROB)}
        for rank, (token_id, logprob) in enumerate(entry.top, start=1)
    ]
