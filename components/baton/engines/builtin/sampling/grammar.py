"""Structured output: which tokens keep an answer inside its guide, by llguidance."""

import functools
import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llguidance
import numpy as np
import numpy.typing as npt

from baton.contract import Guide

# Free whitespace between JSON tokens lets a model fill its whole answer with blanks.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


class GuideError(Exception):
    """A guide is invalid, or too complex to follow."""


class Grammar:
    """One choice's place in a guide. It follows from the output alone, so it needs no handoff."""

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._consumed = 0

    def copy(self) -> "Grammar":
        """Another choice's grammar. Call it before any token is consumed."""
        return Grammar(self._matcher.deep_copy(), self._vocab_size)

    def allowed_after(self, output_ids: Sequence[int]) -> npt.NDArray[np.bool_]:
        matcher = self._matcher
        for token_id in output_ids[self._consumed :]:
            if not matcher.is_stopped():  # with ignore_eos, an answer outlasts its guide
                matcher.consume_token(token_id)
        self._consumed = len(output_ids)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise GuideError(f"the guide cannot be followed further: {_brief(matcher.get_error())}")
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)


class GrammarCompiler:
    """Safe from several threads. The tokenizer is loaded for the first guide."""

    def __init__(self, model: Path, tokenizer: Callable[[], Path], vocab_size: int) -> None:
        self._model = model
        self._tokenizer_folder = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()

    def compile(self, guide: Guide) -> Grammar:
        with self._lock:
            tokenizer = self._tokenizer
        try:
            matcher = llguidance.LLMatcher(tokenizer, _definition(guide), log_level=0)
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise GuideError(f"the {guide.kind} guide is not valid: {_brief(problem)}")
        return Grammar(matcher, self._vocab_size)

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        path = self._tokenizer_folder() / "tokenizer.json"
        try:
            return llguidance.LLTokenizer(
                path.read_text(encoding="utf-8"), self._vocab_size, _end_tokens(self._model)
            )
        except (OSError, ValueError) as error:
            raise GuideError(f"structured output needs a usable tokenizer.json: {error}") from None


def _definition(guide: Guide) -> str:
    if guide.kind == "structural_tag":
        raise GuideError("the built-in engine does not follow structural tags")
    if guide.kind == "json":
        return llguidance.LLMatcher.grammar_from_json_schema(guide.source, defaults=_JSON_STYLE)
    return llguidance.grammar_from(guide.kind, guide.source)


def _end_tokens(model: Path) -> int | list[int] | None:
    for path in (model / "generation_config.json", model / "config.json"):
        if path.exists() and (ids := json.loads(path.read_bytes()).get("eos_token_id")) is not None:
            return ids  # type: ignore[no-any-return]
    return None


def _brief(problem: str) -> str:
    """llguidance appends the parser's state and the whole grammar."""
    return " ".join(problem.partition("<state>")[0].split())[:500]
