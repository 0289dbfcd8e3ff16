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
from baton.gateways.fields.prompt_tokens import has_text_prompt, rewrite_prompts
from baton.gateways.fields.rules import apply_rules, carry_logit_bias, drop_unset
from baton.gateways.retries.retrier import Retrier
from baton.gateways.routes import CHAT, COMPLETIONS
from baton.gateways.served_models import NEEDS_NVEXT, ServedModels
from baton.runtime.gateway_link import TOKENIZER_DIGEST, metadata_header

logger = logging.getLogger(__name__)

_NO_TOOLS = ("none", {"type": "none"})
_Word = Annotated[str, msgspec.Meta(min_length=1)]
_Words = Annotated[list[_Word], msgspec.Meta(max_length=MAX_WORDS)]


@dataclass
class Rewriting:
    """What the rewriting of a request leaves to be done."""

    headers: list[tuple[str, str]] = field(default_factory=list)  # for the frontend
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
        if path not in (CHAT, COMPLETIONS):
            drop_unset(fields)
            await self._apply_model(path, name, fields, rewriting)
            return rewriting
        rewriting.warnings += apply_rules(path, fields)
        if words := fields.pop("bad_words", _Words):
            given = fields.get("bad_words_token_ids", list) or []
            fields.set("bad_words_token_ids", given + await self._bad_words.tokens(name, words))
        await self._apply_model(path, name, fields, rewriting)
        if path == COMPLETIONS:  # these may be left if the prompt is token ids
            fields.drop("add_special_tokens")
            fields.drop("truncation_side")
        if mender := stop_mender(fields):
            rewriting.menders.append(mender)
        if fields.pop("include_reasoning", bool) is False:
            rewriting.menders.append(WITHOUT_REASONING)
        return rewriting

    async def _apply_model(
        self, path: str, name: str, fields: Fields, rewriting: Rewriting
    ) -> None:
        """The part that depends on what the workers say of the model."""
        has_logprobs = path == CHAT and fields.get("logprobs") is True
        has_tools = "tools" in fields and fields.get("tool_choice") not in _NO_TOOLS
        reads_prompt = path == COMPLETIONS and (
            has_text_prompt(fields) or "truncate_prompt_tokens" in fields
        )
        if not (has_logprobs or has_tools or reads_prompt or "logit_bias" in fields):
            return
        model, info = await self._models.get(name)
        if info is None:
            rewriting.warnings.append(f"logit_bias and start tokens need {NEEDS_NVEXT}")
            return
        rewriting.headers.append((metadata_header(TOKENIZER_DIGEST), str(info.tokenizer_digest)))
        rewriting.warnings += carry_logit_bias(fields, info.vocab_size)
        if has_tools and info.tool_problem:
            rewriting.warnings.append(f"tools may have no effect: {info.tool_problem}")
            self._tool_log.note(info.tool_problem)
        if has_logprobs and info.tokenizer_digest:
            rewriting.menders.append(bytes_mender(fields, await model.tokenizer("logprobs")))
        if reads_prompt:
            rewriting.texts = await rewrite_prompts(fields, model, info)
