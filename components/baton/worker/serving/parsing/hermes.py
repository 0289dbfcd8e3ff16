"""Rewrites an answer's text where Dynamo's `hermes` parser would misread it. Pure.

The parser ends a call at a tag inside one of its strings. Outside a call it takes a `{`, a `[` or a
tag like `<total>` for the start of one: it holds the stream back, makes a call of an object that
has a `name`, and drops a list.
"""

import re

THINK, END_THINK = "<think>", "</think>"
CALL, _END_CALL = "<tool_call>", "</tool_call>"
_TAGS = (THINK, END_THINK, _END_CALL)
_TAIL_LENGTH = max(map(len, _TAGS))
_FALSE_STARTS = "{[<"
_NOTABLE = re.compile(r'[{\[<>"\\]')
# The parser passes on unread what an output has before a call, and drops a call that is empty.
_EMPTY_CALL = CALL + _END_CALL
_ESCAPED_TAG_END = r"\u003e"


class HermesText:
    """Follows one choice. Call `mended` with the text of each of its outputs, in order.

    Text outside calls is left alone unless `has_call_token`, since a `<` could begin a real tag.
    """

    def __init__(self, *, has_call_token: bool, parses_reasoning: bool, is_thinking: bool) -> None:
        self._has_call_token = has_call_token
        self._parses_reasoning = parses_reasoning
        self._is_thinking = is_thinking
        self._in_call = self._in_string = self._is_escaped = False
        self._tail = ""

    def mended(self, text: str) -> str:
        so_far, self._tail = self._tail, (self._tail + text)[-_TAIL_LENGTH:]
        if self._is_thinking and END_THINK not in text:
            return text
        if not self._is_escaped and not _NOTABLE.search(text):
            return text
        written, misleads = "", False
        for character in text:
            so_far += character
            if self._in_string:
                written += self._follow_string(character, so_far)
                continue
            written += character
            if self._is_thinking:
                self._is_thinking, misleads = not so_far.endswith(END_THINK), False
            elif self._in_call:
                self._in_string = character == '"'
                self._in_call = not so_far.endswith(_END_CALL)
            else:
                misleads |= character in _FALSE_STARTS
                self._in_call = so_far.endswith(CALL)
                self._is_thinking |= self._parses_reasoning and so_far.endswith(THINK)
        if misleads and self._has_call_token and not self._in_call and not self._is_thinking:
            self._tail = ""
            return written + _EMPTY_CALL
        return written

    def _follow_string(self, character: str, so_far: str) -> str:
        if self._is_escaped:
            self._is_escaped = False
        elif character == "\\":
            self._is_escaped = True
        elif character == '"':
            self._in_string = False
        elif so_far.endswith(_TAGS):
            return _ESCAPED_TAG_END
        return character
