"""Decides what each request's outputs need, from the parsers that the frontend will run on them."""

import functools
from collections.abc import Callable

from tokenizers import Tokenizer

from baton.contract import Guide, Request, Stream, Tokens
from baton.runtime import gateway_link
from baton.worker.parsers import Parsers
from baton.worker.serving.dynamo_request import DynamoRequest
from baton.worker.serving.parsing.editor import OutputEditor
from baton.worker.serving.parsing.hermes import CALL, END_THINK, THINK, HermesText
from baton.worker.serving.parsing.joiner import TokenJoiner

Join = Callable[[Stream, Tokens], Tokens]

# These give the same answer behind a `TokenJoiner`. Some others have words for markers.
_JOINING_TOOL_PARSERS = (
    *(None, "hermes", "qwen3_coder", "llama3_json", "mistral", "harmony", "gemma4", "glm47"),
    *("deepseek_v3", "deepseek_v3_1", "kimi_k2", "minimax_m2", "nemotron_deci", "jamba"),
    "pythonic",
)
_JOINING_REASONING_PARSERS = (None, "qwen3", "gpt_oss", "gemma4", "mistral")
_FINAL_CHANNEL = "<|channel|>final<|message|>"
_PROMPT_END_TOKENS = 16


class ParserAids:
    def __init__(self, parsers: Parsers, tokenizer: Tokenizer | None) -> None:
        self._parsers = parsers
        self._text_of = None if tokenizer is None else _token_texts(tokenizer)
        self._has_call_token = tokenizer is not None and tokenizer.token_to_id(CALL) is not None

    def join(self) -> Join | None:
        """How one request's waiting tokens may be joined, if at all."""
        tool_call, reasoning = self._parsers.tool_call, self._parsers.reasoning
        if tool_call is None and reasoning is None:
            return Stream.with_backlog
        is_known = tool_call in _JOINING_TOOL_PARSERS and reasoning in _JOINING_REASONING_PARSERS
        return TokenJoiner(self._text_of).join if is_known and self._text_of else None

    def editor(
        self, request: Request, body: DynamoRequest, kind: str | None
    ) -> OutputEditor | None:
        """A completion must stay raw. Only a gateway, with `kind`, can tell a chat from one."""
        guide = request.sampling.guide
        if self._text_of is None or not (kind or body.get("require_reasoning")):
            return None
        if guide is not None and guide.kind != "structural_tag":
            opening = self._opening(request, guide)
            return OutputEditor(self._text_of, opening) if opening else None
        # The frontend looks for stop strings only in the text that it decodes itself.
        has_stop_strings = (body.get("stop_conditions") or {}).get("stop")
        has_calls = kind == gateway_link.WITH_TOOLS and self._parsers.tool_call == "hermes"
        if not has_calls or has_stop_strings:
            return None
        return OutputEditor(self._text_of, hermes=self._hermes_text(request))

    def _opening(self, request: Request, guide: Guide) -> str:
        """A guide holds from the first token, which the parser would take for reasoning."""
        if self._parsers.reasoning == "gpt_oss" and _FINAL_CHANNEL not in guide.source:
            return _FINAL_CHANNEL
        is_open = self._parsers.reasoning == "qwen3" and self._opens_reasoning(request)
        return END_THINK if is_open and END_THINK not in guide.source else ""

    def _hermes_text(self, request: Request) -> HermesText:
        assert self._text_of is not None
        reasoning = self._parsers.reasoning
        # Any other parser may take an answer for reasoning from its first token.
        is_thinking = self._opens_reasoning(request) if reasoning == "qwen3" else bool(reasoning)
        hermes = HermesText(
            has_call_token=self._has_call_token,
            parses_reasoning=bool(reasoning),
            is_thinking=is_thinking,
        )
        for token_id in request.prompt[len(request.prompt) - request.resumed_tokens :]:
            hermes.mended(self._text_of(token_id))
        return hermes

    def _opens_reasoning(self, request: Request) -> bool:
        assert self._text_of is not None
        end = len(request.prompt) - request.resumed_tokens
        last = request.prompt[max(0, end - _PROMPT_END_TOKENS) : end]
        return "".join(map(self._text_of, last)).rstrip().endswith(THINK)


def _token_texts(tokenizer: Tokenizer) -> Callable[[int], str]:
    # Some decoders drop the space before a text's first token, so another token goes first.
    lead = tokenizer.encode("a", add_special_tokens=False).ids
    start = len(tokenizer.decode(lead, skip_special_tokens=False))

    @functools.cache
    def text_of(token_id: int) -> str:
        return str(tokenizer.decode([*lead, token_id], skip_special_tokens=False)[start:])

    return text_of
