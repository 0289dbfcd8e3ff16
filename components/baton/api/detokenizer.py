"""An answer's tokens, as the text that may be shown so far. Pure."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from baton.api.options import CallOptions

_CONTEXT_TOKENS = 5  # the prompt's last tokens decide whether the first has a leading space
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class IncrementalDetokenizer:
    def __init__(self, tokenizer: Tokenizer, options: CallOptions, prompt: Sequence[int]) -> None:
        self.has_stopped = False
        self._tokenizer = tokenizer
        self._options = options
        self._count = 0
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        # A context that starts in mid-character would garble the answer's first byte tokens too.
        while self._context and self._decode(self._context).startswith(_UNFINISHED):
            del self._context[0]
        self._undecoded: list[int] = []
        self._held = ""  # it may turn out to begin a stop string

    def add(self, token_ids: Sequence[int]) -> str:
        return "".join(self._add(token_id) for token_id in token_ids if not self.has_stopped)

    def flush(self) -> str:
        """What was held back, once no token will follow."""
        return "" if self.has_stopped else self._held + self._new_text()

    def _add(self, token_id: int) -> str:
        stopping = self._options.request.stopping
        self._count += 1
        may_stop = self._count > stopping.min_tokens
        if may_stop and token_id in stopping.stop_token_ids:
            return ""
        self._undecoded.append(token_id)
        text = self._new_text()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._context, self._undecoded = self._undecoded, []
        return self._before_stop(self._held + text) if may_stop else text

    def _new_text(self) -> str:
        return self._decode(self._context + self._undecoded)[len(self._decode(self._context)) :]

    def _decode(self, ids: list[int]) -> str:
        skip = self._options.skips_special_tokens
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip))

    def _before_stop(self, text: str) -> str:
        stops = self._options.stop
        if found := [(text.find(stop), len(stop)) for stop in stops if stop in text]:
            start, length = min(found)
            self.has_stopped = True
            return text[: start + length if self._options.shows_stop else start]
        cut = 0
        while cut < len(text) and not any(stop.startswith(text[cut:]) for stop in stops):
            cut += 1
        self._held = text[cut:]
        return text[:cut]
