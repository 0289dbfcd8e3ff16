"""The tokens that end a model's answer."""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from baton.errors import BatonError
from baton.pretrained.tokenizer import load_tokenizer, special_tokens
from baton.runtime.hub import read_model_json


def end_token_ids(model: Path, tokenizer: Path, loaded: Tokenizer | None = None) -> list[int]:
    """Those of the model's configs and the tokenizer's own, if the model can write them."""
    ids = configured_end_ids(model) or []
    text = special_tokens(tokenizer).get("eos_token")
    if text is not None and (tokenizer / "tokenizer.json").exists():
        own = (loaded or load_tokenizer(tokenizer)).token_to_id(text)
        if own is not None and own not in ids:
            ids.append(own)
    size = vocab_size(model)
    return [token for token in ids if token >= 0 and (size is None or token < size)]


def configured_end_ids(model: Path) -> list[int] | None:
    """As in `transformers`, generation_config.json overrules config.json."""
    for name in ("generation_config.json", "config.json"):
        try:
            ids = msgspec.convert(_field(model / name, "eos_token_id"), list[int] | int | None)
        except msgspec.ValidationError as error:
            raise BatonError(f"eos_token_id in {model / name} is not valid: {error}") from None
        if ids is not None:
            return ids if isinstance(ids, list) else [ids]
    return None


def vocab_size(model: Path) -> int | None:
    size = _field(model / "config.json", "vocab_size", prefers_text=True)
    return size if isinstance(size, int) else None


def _field(path: Path, key: str, prefers_text: bool = False) -> Any:
    """A vision-language model keeps some fields in `text_config`."""
    config = read_model_json(path, required=False)
    text_config = config.get("text_config")
    values = [config.get(key), text_config.get(key) if isinstance(text_config, dict) else None]
    given = [value for value in values if value is not None]
    return given[-1 if prefers_text else 0] if given else None
