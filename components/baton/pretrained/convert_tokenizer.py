"""Run in a process of its own: write the tokenizer of one folder into another as tokenizer.json."""

import json
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

_PROBE = "A probe, naïve as it is: 12345 words.\n\n    def f(x):\n        return x"


def convert(source: Path, target: Path) -> None:
    from transformers import AutoTokenizer

    config = source / "tokenizer_config.json"
    if config.exists() and "auto_map" in json.loads(config.read_bytes()):
        raise ValueError("the tokenizer comes with code of its own, which is not run")
    # Read first, since transformers takes any other such file for tiktoken's and guesses its regex.
    original = None if (source / "merges.txt").exists() else _sentencepiece(source)
    loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not loaded.is_fast:
        raise ValueError(f"transformers has no converter for {type(loaded).__name__}")
    tokenizer = loaded.backend_tokenizer
    if original is not None:
        tokenizer = _with_merges_by_score(tokenizer, original)
        if _encode(tokenizer).tokens != original.encode(_PROBE, out_type=str):
            raise ValueError("the result splits text otherwise than SentencePiece does")
    elif tokenizer.decode(_encode(tokenizer).ids).strip() != _PROBE:
        raise ValueError("the result loses text")
    tokenizer.save(str(target / "tokenizer.json"))
    (target / "special_tokens_map.json").write_text(json.dumps(loaded.special_tokens_map))


def _encode(tokenizer: Tokenizer) -> Any:
    return tokenizer.encode(_PROBE, add_special_tokens=False)


def _sentencepiece(folder: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    path = min(folder.glob("*.model"), key=lambda path: (path.name != "tokenizer.model", path))
    try:
        return SentencePieceProcessor(str(path))
    except (OSError, RuntimeError):
        raise ValueError(f"{path.name} is not a SentencePiece model") from None


def _with_merges_by_score(tokenizer: Tokenizer, original: Any) -> Tokenizer:
    """transformers 5 orders merges by id, which splits runs of spaces as the model never saw."""
    definition = json.loads(tokenizer.to_str())
    merges = definition["model"].get("merges", [])
    merges.sort(key=lambda pair: -original.get_score(original.piece_to_id("".join(pair))))
    ordered: Tokenizer = Tokenizer.from_str(json.dumps(definition))
    return ordered


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it in vain
    try:
        convert(*map(Path, sys.argv[1:]))
    except Exception as error:  # each tokenizer class fails in its own way
        sys.exit(" ".join(str(error).split()) or repr(error))
