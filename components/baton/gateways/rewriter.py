"""Checks a request that runs the model, and rewrites it into one that the frontend serves."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from baton.cause_log import CauseLog
from baton.gateways.chunks.mender import Mender
from baton.gateways.chunks.reasoning import WITHOUT_REASONING
from baton.gateways.chunks.stops import stop_mender
from baton.gateways.chunks.token_bytes import bytes_mender
from baton.gateways.fields import limits
from baton.gateways.fields.bad_words import MAX_WORDS, BadWords
from baton.gateways.fields.body import Fields
from baton.gateways.fields.history import may_need_mending, mended_messages
from baton.gateways.fields.prompt_tokens import has_text_prompt, rewrite_prompts
from baton.gateways.fields.rules import apply_rules, carry_logit_bias, drop_unset
from baton.gateways.retries.retrier import Retrier
from baton.gateways.routes import CHAT, COMPLETIONS
from baton.gateways.served_models import NEEDS_NVEXT, ServedModels
from baton.runtime.gateway_link import (
    CHAT_KIND,
    TOKENIZER_DIGEST,
    WITH_TOOLS,
    WITHOUT_TOOLS,
    ModelInfo,
    metadata_header,
)

logger = logging.getLogger(__name__)

_NO_INFO = f"logit_bias, start tokens and the mending of histories need {NEEDS_NVEXT}"
_NO_TOOLS = ("none", {"type": "none"})
_Word = Annotated[str, msgspec.Meta(min_length=1)]
_Words = Annotated[list[_Word], msgspec.Meta(max_length=MAX_WORDS)]


@dataclass
class Rewriting:
    """What the rewriting of a request leaves to be done."""

    headers: dict[str, str] = field(default_factory=dict)  # for the frontend
    warnings: list[str] = field(default_factory=list)
    menders: list[Mender] = field(default_factory=list)
    texts: tuple[str, ...] = ()  # the prompts that have become token ids


class Rewriter:
    def __init__(self, retrier: Retrier, models: ServedModels) -> None:
        self._models = models
        self._bad_words = BadWords(retrier)
        self._tool_log = CauseLog(logger, "A request has tools, but %s")

    async def check_limits(self, name: str, fields: Fields) -> None:
        limits.check_options(fields)
        if limits.has_long_text(fields):
            model, _ = await self._models.get(name)
            await asyncio.to_thread(limits.check_text, fields, await model.fresh_info())

    async def rewrite(self, path: str, name: str, fields: Fields) -> Rewriting:
        """`name` is the model's."""
        await self.check_limits(name, fields)
        rewriting = Rewriting()
        if path in (CHAT, COMPLETIONS):
            await self._rewrite_options(path, name, fields, rewriting)
        else:
            drop_unset(fields)
        if path == COMPLETIONS:
            await self._rewrite_completion(name, fields, rewriting)
            return rewriting
        if path == CHAT:
            await self._rewrite_chat(name, fields, rewriting)
        if _offers_tools(fields) and (info := await self._info(name, rewriting)):
            self._check_tools(fields, info, rewriting)
        kind = WITH_TOOLS if _offers_tools(fields) else WITHOUT_TOOLS
        rewriting.headers[metadata_header(CHAT_KIND)] = kind
        return rewriting

    async def _rewrite_options(
        self, path: str, name: str, fields: Fields, rewriting: Rewriting
    ) -> None:
        rewriting.warnings += apply_rules(path, fields)
        if words := fields.pop("bad_words", _Words):
            given = fields.get("bad_words_token_ids", list) or []
            fields.set("bad_words_token_ids", given + await self._bad_words.tokens(name, words))
        if "logit_bias" in fields and (info := await self._info(name, rewriting)):
            rewriting.warnings += carry_logit_bias(fields, info.vocab_size)
        if mender := stop_mender(fields):
            rewriting.menders.append(mender)

    async def _rewrite_completion(self, name: str, fields: Fields, rewriting: Rewriting) -> None:
        reads_prompt = has_text_prompt(fields) or "truncate_prompt_tokens" in fields
        if reads_prompt and (info := await self._info(name, rewriting)):
            model, _ = await self._models.get(name)
            rewriting.texts = await rewrite_prompts(fields, model, info)
        fields.drop("add_special_tokens")
        fields.drop("truncation_side")
        if "skip_special_tokens" not in fields:  # some parsers turn it off, on this route too
            fields.set("skip_special_tokens", True)

    async def _rewrite_chat(self, name: str, fields: Fields, rewriting: Rewriting) -> None:
        if fields.pop("include_reasoning", bool) is False:
            rewriting.menders.append(WITHOUT_REASONING)
        if "messages" in fields and may_need_mending(fields.raw["messages"]):
            info = await self._info(name, rewriting)
            kind = "tool_use" if _offers_tools(fields) else "default"
            template = info.templates.get(kind) if info else None
            fields.set("messages", mended_messages(fields.get("messages", list), template))
        has_logprobs = fields.get("logprobs") is True
        if has_logprobs and (info := await self._info(name, rewriting)) and info.tokenizer_digest:
            model, _ = await self._models.get(name)
            rewriting.menders.append(bytes_mender(fields, await model.tokenizer("logprobs")))

    def _check_tools(self, fields: Fields, info: ModelInfo, rewriting: Rewriting) -> None:
        problem = info.tool_problem
        if info.takes_json_for_calls and _is_held_to_json(fields):
            problem = "response_format leaves the model no way to call one"
            fields.set("tool_choice", "none")
        if problem:
            rewriting.warnings.append(f"tools may have no effect: {problem}")
            self._tool_log.note(problem)

    async def _info(self, name: str, rewriting: Rewriting) -> ModelInfo | None:
        """The worker will check that the request was rewritten for its model."""
        _, info = await self._models.get(name)
        if info is None:
            rewriting.warnings.append(_NO_INFO)
        else:
            rewriting.headers[metadata_header(TOKENIZER_DIGEST)] = str(info.tokenizer_digest)
        return info


def _offers_tools(fields: Fields) -> bool:
    return "tools" in fields and fields.get("tool_choice") not in _NO_TOOLS


def _is_held_to_json(fields: Fields) -> bool:
    """A tool that is required or named has a guide of its own."""
    kind = (fields.get("response_format", dict) or {}).get("type")
    return kind in ("json_object", "json_schema") and fields.get("tool_choice") in (None, "auto")
