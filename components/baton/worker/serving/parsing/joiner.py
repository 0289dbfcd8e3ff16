"""Joins the tokens that wait for a worker that lags, where no parser can tell."""

import re
from collections.abc import Callable

from baton.contract import Stream, Tokens

# Every marker that the parsers look for begins and ends with one of these, as does a call in JSON.
_BRACKET = re.compile(r"[<>\[\]{}]")
_NO_PART_OF_A_MARKER = re.compile(r"\s\S|[^\w\s|/:]", re.ASCII)


class TokenJoiner:
    """For one request. A parser acts on whole outputs: it trims one that holds a marker, and may
    drop the text beside it. So a token with a bracket goes alone, and so do those that could
    continue it to a marker.
    """

    def __init__(self, text_of: Callable[[int], str]) -> None:
        self._text_of = text_of
        self._clear_choices: set[int] = set()  # those that have no marker half written

    def join(self, stream: Stream, frame: Tokens) -> Tokens:
        if self._has_bracket(frame):
            self._clear_choices.discard(frame.choice)
        elif frame.choice in self._clear_choices:
            return stream.with_backlog(frame, stop_at=self._has_bracket)
        elif any(_NO_PART_OF_A_MARKER.search(self._text_of(each)) for each in frame.token_ids):
            self._clear_choices.add(frame.choice)
        return frame

    def _has_bracket(self, frame: Tokens) -> bool:
        return any(_BRACKET.search(self._text_of(each)) for each in frame.token_ids)
