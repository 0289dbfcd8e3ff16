"""A folder's tokenizer as a tokenizer.json, which is the form that all of Baton reads."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from baton.errors import BatonError
from baton.runtime import locks
from baton.runtime.hub import file_names, read_model_json
from baton.runtime.process import ModuleError, module_output
from baton.runtime.state import user_folder

OTHER_TOKENIZER = "name a model or a folder that has its tokenizer.json with --tokenizer"

_CONVERTER = "baton.pretrained.convert_tokenizer"  # a process, since it imports transformers
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
# The model types that have GPT-NeoX's tokenizer where tokenizer_config.json names no class.
_NEOX_TYPES = ("falcon_mamba", "gpt_neox", "mamba", "mamba2", "mpt", "olmo", "olmoe", "rwkv")


def is_tiktoken(folder: Path) -> bool:
    names = file_names(folder)
    has_ranks = any(name == "tiktoken.model" or name.endswith(".tiktoken") for name in names)
    return has_ranks and "tokenizer.json" not in names


def with_tokenizer_json(folder: Path) -> Path:
    """`folder`, unless its tokenizer is in an older form. Then a copy that has it converted."""
    names = file_names(folder)
    is_older = "merges.txt" in names or any(name.endswith(".model") for name in names)
    if "tokenizer.json" in names or is_tiktoken(folder) or not is_older:
        return folder
    paths = [path for name in names if (path := folder / name).exists()]
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    copy = user_folder() / f"tokenizer-{hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]}"
    if not (copy / "tokenizer.json").exists():
        _convert(folder, paths, copy)
    locks.keep_from_cleaners(copy)
    return copy


def load_tokenizer(folder: Path) -> Tokenizer:
    """It adds the special tokens that transformers 5 does, which ignores `add_bos_token`."""
    path = folder / "tokenizer.json"
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise BatonError(f"cannot read {path}: {error}; {OTHER_TOKENIZER}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # transformers overrules these files: OLMo's would end each prompt with an end-of-text token.
    if adds_special_tokens(tokenizer) and _is_neox(folder):
        tokenizer.post_processor = None
    return tokenizer


def adds_special_tokens(tokenizer: Tokenizer) -> bool:
    """Whether `encode_prompt` gives any token that is not in the text."""
    return bool(tokenizer.num_special_tokens_to_add(is_pair=False))


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """A text prompt with the special tokens that its tokenizer adds, but no second start token."""
    (encoding,) = tokenizer.encode_batch_fast([text])  # unlike `encode`, it releases the GIL
    token_ids: list[int] = encoding.ids
    is_added = encoding.special_tokens_mask  # 0 for a special token that the text spells out
    text_start = is_added.index(0) if 0 in is_added else 0
    if text_start and token_ids[text_start] == token_ids[0]:
        return token_ids[text_start:]
    return token_ids


def special_tokens(folder: Path) -> dict[str, str]:
    """The text of `eos_token` and its like."""
    found: dict[str, str] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):  # the last one wins
        config = read_model_json(folder / name, required=False)
        found |= {key: text for key in _SPECIAL_TOKENS if (text := _text(config.get(key)))}
    return found


def _is_neox(folder: Path) -> bool:
    config = read_model_json(folder / "tokenizer_config.json", required=False)
    if name := config.get("tokenizer_class"):
        return name in ("GPTNeoXTokenizer", "GPTNeoXTokenizerFast")
    return read_model_json(folder / "config.json", required=False).get("model_type") in _NEOX_TYPES


def _text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _convert(folder: Path, paths: list[Path], copy: Path) -> None:
    with tempfile.TemporaryDirectory(dir=copy.parent) as name:
        draft = Path(name)
        try:
            module_output(_CONVERTER, (str(folder), name), os.environ | {"HF_HUB_OFFLINE": "1"})
        except ModuleError as cause:
            raise BatonError(
                f"{folder} has no tokenizer.json, and its other tokenizer files do not convert to "
                f"one ({cause}); {OTHER_TOKENIZER}"
            ) from None
        for path in paths:
            with contextlib.suppress(FileExistsError):
                (draft / path.name).symlink_to(path)
        copy.mkdir(0o700, exist_ok=True)
        # Workers convert side by side, so the file that marks the copy as complete comes last.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "tokenizer.json"):
            path.replace(copy / path.name)
