"""Gives each token of a chat's logprobs its own bytes. Pure.

The frontend takes them from the token's text, in which a part of a character is U+FFFD.
"""

import functools
import re
from typing import TYPE_CHECKING

from baton.gateways.chunks.mender import Chunk, Mender
from baton.gateways.fields.body import Fields

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_ID_PREFIX = "token_id:"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if byte != ord(" ") and chr(byte).isprintable()]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(_OTHERS)
}


def bytes_mender(fields: Fields, tokenizer: "Tokenizer") -> Mender:
    """It has the frontend write ids for tokens, and so changes the request."""
    wants_ids = fields.get("return_tokens_as_token_ids") is True
    fields.set("return_tokens_as_token_ids", True)
    skips = fields.get("skip_special_tokens") is not False
    spell = functools.partial(text_and_bytes, tokenizer, skips_special_tokens=skips)

    def mend(chunk: Chunk) -> None:
        for choice in chunk["choices"]:
            for chosen in (choice.get("logprobs") or {}).get("content") or ():
                for entry in (chosen, *chosen["top_logprobs"]):
                    text, entry["bytes"] = spell(int(entry["token"].removeprefix(_ID_PREFIX)))
                    entry["token"] = entry["token"] if wants_ids else text

    return Mender(_ID_PREFIX.encode(), mend)


def text_and_bytes(
    tokenizer: "Tokenizer", token_id: int, skips_special_tokens: bool = True
) -> tuple[str, list[int] | None]:
    text = tokenizer.decode([token_id], skip_special_tokens=skips_special_tokens)
    piece = tokenizer.id_to_token(token_id) or ""
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return text, [int(byte[1], 16)]
    if "\N{REPLACEMENT CHARACTER}" in text and all(letter in _BYTE_OF for letter in piece):
        return text, [_BYTE_OF[letter] for letter in piece]
    # SentencePiece writes a word's space as this sign, and drops it at the start of a text.
    if piece.startswith("\N{LOWER ONE EIGHTH BLOCK}") and len(piece) > len(text):
        text = f" {text}"
    return text, list(text.encode()) or None
