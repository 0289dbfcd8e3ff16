"""Gives the frontend other text for an output than its tokens have. Pure.

The frontend takes an output's `text` in place of its own decoding, and counts only `token_ids`.
"""

import copy
from collections.abc import Callable, Iterator

from baton.worker.serving.dynamo_output import DynamoOutput
from baton.worker.serving.parsing.hermes import HermesText

_PART_OF_A_CHARACTER = "\ufffd"


class OutputEditor:
    """For one request. Each choice begins with `opening`, and is mended by a copy of `hermes`."""

    def __init__(
        self, text_of: Callable[[int], str], opening: str = "", hermes: HermesText | None = None
    ) -> None:
        self._text_of = text_of
        self._opening = opening
        self._hermes = hermes
        self._choices: dict[int, HermesText | None] = {}

    def edited(self, output: DynamoOutput) -> Iterator[DynamoOutput]:
        if (choice := output["index"]) not in self._choices:
            self._choices[choice] = copy.copy(self._hermes)
            if self._opening:
                # A chat takes its prompt's logprobs from the first output.
                kept = {key: output[key] for key in output.keys() & {"index", "engine_data"}}
                yield {"token_ids": [], "text": self._opening} | kept
        hermes = self._choices[choice]
        # Only the frontend's own decoding hides a stop token.
        yield self._mended(output, hermes) if hermes and "stop_reason" not in output else output

    def _mended(self, output: DynamoOutput, hermes: HermesText) -> DynamoOutput:
        tokens = [self._text_of(each) for each in output["token_ids"]]
        mended = hermes.mended(text := "".join(tokens))
        if mended == text:
            return output
        if _PART_OF_A_CHARACTER in text:  # only the frontend's decoder can complete it
            self._choices[output["index"]] = None  # the parser's state is now unknown
            return output
        for alternatives in output.get("top_logprobs", ()):
            for entry in alternatives:
                entry["token"] = self._text_of(entry["token_id"])
        return output | {"text": mended, "tokens": tokens}
