"""Structured output: which tokens keep an answer inside its guide, by llguidance.

The engine runs this only in other processes: see `guide_process`.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llguidance
import numpy as np
import numpy.typing as npt

from baton.contract import Guide
from baton.engines.builtin.guides.json_schemas import make_followable
from baton.errors import BatonError
from baton.pretrained.end_tokens import end_token_ids

# Free whitespace between JSON tokens lets a model fill its whole answer with blanks.
# llguidance 0.7 reads a separator as text and 1.x as a regex, so these must mean the same as both.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GuideError(Exception):
    """A guide is invalid, or too complex to follow."""


class Grammar:
    """One choice's place in a guide. It follows from the output alone, so it needs no handoff.

    llguidance 0.7 knows one end token, so the matcher has the first of `end_ids` stand for all.
    """

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int, end_ids: list[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._consumed = 0

    def copy(self) -> "Grammar":
        twin = Grammar(self._matcher.deep_copy(), self._vocab_size, self._end_ids)
        twin._consumed = self._consumed
        return twin

    def allowed_after(self, output_ids: Sequence[int]) -> npt.NDArray[np.bool_]:
        matcher = self._matcher
        for token_id in output_ids[self._consumed :]:
            if matcher.is_stopped():  # with ignore_eos, an answer outlasts its guide
                break
            ends = token_id in self._end_ids and matcher.is_accepting()
            matcher.consume_token(self._end_ids[0] if ends else token_id)
        self._consumed = len(output_ids)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise GuideError(f"the guide cannot be followed further: {_brief(matcher.get_error())}")
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if allowed[self._end_ids[0]] and (matcher.is_stopped() or matcher.is_accepting()):
            allowed[self._end_ids] = True
        return allowed


class GrammarCompiler:
    def __init__(self, model: Path, tokenizer: Path, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tokenizer: llguidance.LLTokenizer | str
        try:
            definition = (tokenizer / "tokenizer.json").read_text(encoding="utf-8")
            end_ids = [each for each in end_token_ids(model, tokenizer) if each < vocab_size]
            first_end = end_ids[0] if end_ids else None
            try:
                self._tokenizer = llguidance.LLTokenizer(definition, vocab_size, first_end)
            except ValueError:  # it has more tokens than the model, and the masks leave those out
                self._tokenizer = llguidance.LLTokenizer(definition, None, first_end)
            self._end_ids = end_ids or [self._tokenizer.eos_token]
        except (OSError, ValueError, BatonError) as error:  # other requests can still be served
            self._tokenizer = getattr(error, "strerror", str(error))

    def compile(self, guide: Guide) -> Grammar:
        if isinstance(self._tokenizer, str):
            raise GuideError(f"structured output needs a usable tokenizer.json: {self._tokenizer}")
        try:
            matcher = llguidance.LLMatcher(self._tokenizer, _definition(guide), log_level=0)
            problem = matcher.get_error()
        except (ValueError, RecursionError) as error:
            problem = str(error)
        if problem:
            raise GuideError(f"the {guide.kind} guide is not valid: {_brief(problem)}")
        return Grammar(matcher, self._vocab_size, self._end_ids)


def _definition(guide: Guide) -> str:
    if guide.kind == "structural_tag":
        raise GuideError("the built-in engine does not follow structural tags")
    if guide.kind == "json":
        make_followable(schema := json.loads(guide.source))
        return llguidance.LLMatcher.grammar_from_json_schema(
            json.dumps(schema), defaults=_JSON_STYLE
        )
    return llguidance.grammar_from(guide.kind, guide.source)


def _brief(problem: str) -> str:
    """llguidance appends the parser's state and the whole grammar."""
    return " ".join(problem.partition("<state>")[0].split())[:500]
