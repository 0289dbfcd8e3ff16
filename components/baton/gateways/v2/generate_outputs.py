"""The frontend's completions, as the replies of Triton's /generate. Pure."""

from collections import defaultdict
from typing import Any

from baton.gateways.v2.generate_inputs import Inputs
from baton.gateways.v2.models import VERSION


class ReplyBuilder:
    """Writes the replies to one request: one for a whole answer, or one for each chunk."""

    def __init__(self, inputs: Inputs, name: str) -> None:
        self._inputs = inputs
        self._common: dict[str, Any] = {"id": inputs.id} if inputs.id else {}
        self._common |= {"model_name": name, "model_version": VERSION}
        self._common |= {"sequence_end": False, "sequence_id": 0, "sequence_start": False}
        has_prompt = not (inputs.stream or inputs.exclude_input_in_output)
        self._prefix = inputs.text_input if has_prompt else ""
        self._logprob_sums: defaultdict[int, float] = defaultdict(float)
        self._tokens_counted = 0

    def reply(self, completion: dict[str, Any]) -> dict[str, Any]:
        inputs = self._inputs
        choices = sorted(completion["choices"], key=lambda choice: choice["index"])
        outputs = {"text_output": [self._prefix + choice["text"] for choice in choices]}
        if inputs.stream and inputs.num_return_sequences > 1:
            outputs["sequence_index"] = [choice["index"] for choice in choices]
        if inputs.return_log_probs or inputs.return_cumulative_logprob:
            outputs |= self._logprobs(choices)
        if inputs.return_finish_reason:
            outputs["finish_reason"] = [choice.get("finish_reason") or "" for choice in choices]
        if inputs.return_stop_reason:
            outputs["stop_reason"] = [str((completion.get("nvext") or {}).get("stop_reason", ""))]
        if inputs.return_num_input_tokens:
            outputs["num_input_tokens"] = [completion["usage"]["prompt_tokens"]]
        if inputs.return_num_output_tokens:
            total = completion["usage"]["completion_tokens"]
            outputs["num_output_tokens"] = [total - self._tokens_counted]
            self._tokens_counted = total
        # An output with one element loses its list.
        return self._common | {name: v[0] if len(v) == 1 else v for name, v in outputs.items()}

    def _logprobs(self, choices: list[dict[str, Any]]) -> dict[str, list[Any]]:
        rows = [(choice.get("logprobs") or {}).get("token_logprobs") or [] for choice in choices]
        for choice, row in zip(choices, rows, strict=True):
            self._logprob_sums[choice["index"]] += sum(row)
        sums = [self._logprob_sums[choice["index"]] for choice in choices]
        outputs = {"cumulative_logprob": sums} if self._inputs.return_cumulative_logprob else {}
        if self._inputs.return_log_probs:
            width = max(map(len, rows))  # the rows of a tensor are equally long
            flat = [value for row in rows for value in row + [0.0] * (width - len(row))]
            outputs |= {"cum_log_probs": sums, "output_log_probs": flat}
        return outputs
