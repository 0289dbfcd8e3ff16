"""A completion's prompts as token ids, where the frontend would tokenize them otherwise.

It adds no special token to text, such as the start token of Llama 3, and it cannot truncate.
"""

import asyncio
import re
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec

from baton.gateways.fields.body import Fields
from baton.gateways.refusal import CONTEXT_CODE, RefusalError, context_message
from baton.gateways.served_models import ServedModel
from baton.runtime.gateway_link import ModelInfo

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TEXT = re.compile(rb'(\[\s*)?"')
_ID_LISTS = re.compile(rb"\[\s*\[")
_INLINE_CHARACTERS = 2000  # a thread would take longer than tokenizing these does
_Kept = Annotated[int, msgspec.Meta(ge=-1)]


def has_text_prompt(fields: Fields) -> bool:
    return bool(_TEXT.match(fields.raw.get("prompt", b"")))


def prompt_texts(fields: Fields) -> tuple[str, ...]:
    """Empty if the prompts are token ids."""
    given = fields.get("prompt", str | tuple[str, ...]) if has_text_prompt(fields) else ()
    return (given,) if isinstance(given, str) else given


async def rewrite_prompts(fields: Fields, model: ServedModel, info: ModelInfo) -> tuple[str, ...]:
    """Return the texts that have become token ids whole, which an echo shows in their place."""
    adds = fields.pop("add_special_tokens", bool) is not False
    side = fields.pop("truncation_side", Literal["left", "right"])
    kept = fields.pop("truncate_prompt_tokens", _Kept)
    # Text that is to get no special tokens becomes ids too, or a second gateway would add them.
    if "prompt" not in fields or not (
        kept or (info.adds_special_tokens and has_text_prompt(fields))
    ):
        return ()
    if texts := prompt_texts(fields):
        tokenizer = await model.tokenizer("truncate_prompt_tokens")
        prompts = [await token_ids(tokenizer, text, adds) for text in texts]
    elif _ID_LISTS.match(fields.raw["prompt"]):
        prompts = fields.get("prompt", list[list[int]])
    else:
        prompts = [fields.get("prompt", list[int])]
    if kept == -1 or max(map(len, prompts)) > info.max_seq_len:
        info = await model.fresh_info() or info
    if kept == -1:  # as many as fit
        kept = max(1, info.max_seq_len - (fields.get("max_tokens", int) or 1))
    if kept and any(len(prompt) > kept for prompt in prompts):
        prompts, texts = [each[:kept] if side == "right" else each[-kept:] for each in prompts], ()
    if (longest := max(map(len, prompts))) > info.max_seq_len:
        message = context_message(info.max_seq_len, f"{longest} tokens")
        refusal = RefusalError(400, message, code=CONTEXT_CODE)
        details = {"type": "context_length", "limit": info.max_seq_len, "actual": longest}
        refusal.reply = {"message": message, "type": "Bad Request", "details": details}
        raise refusal
    fields.set("prompt", prompts if len(prompts) > 1 else prompts[0])
    return texts


async def token_ids(tokenizer: "Tokenizer", text: str, adds_special_tokens: bool) -> list[int]:
    from baton.pretrained.tokenizer import encode_prompt

    def encode() -> list[int]:
        if adds_special_tokens:
            return encode_prompt(tokenizer, text)
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    return encode() if len(text) <= _INLINE_CHARACTERS else await asyncio.to_thread(encode)
