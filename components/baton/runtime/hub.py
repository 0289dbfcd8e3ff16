"""A model's files, from a folder or from the Hugging Face Hub."""

import contextlib
import json
from pathlib import Path
from typing import Any

from baton.errors import BatonError

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_WEIGHTS = ["model*.safetensors"]  # not the second copy that some repositories keep
_TOKENIZERS = ("tokenizer.json", "*.model", "*.tiktoken")
_CONFIGS = frozenset({"config.json", "tokenizer_config.json"})
_HUB_SECONDS = 10


def model_folder(name: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Download what is missing, with a progress bar. A cached model needs no network."""
    path = Path(name)
    with contextlib.suppress(OSError, RuntimeError):
        if (path := path.expanduser()).is_dir():
            return path.resolve()
    if name.startswith(("/", ".", "~")):
        raise BatonError(f"the model folder {name} does not exist")
    patterns = _SMALL_FILES + (_WEIGHTS if weights else [])
    cached = _cached(name, revision, patterns)
    if cached is not None and has_tokenizer(cached) and (not weights or _has_weights(cached)):
        return cached
    return _download(name, revision, patterns)


def read_model_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """The object in a file such as config.json. It is empty if an optional file is missing."""
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise BatonError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise BatonError(f"{path} is not a JSON object")
    return content


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZERS)


def _has_weights(folder: Path) -> bool:
    """An interrupted download leaves a snapshot that lacks some of its shards."""
    index = folder / "model.safetensors.index.json"
    shards = ["model.safetensors"]
    if index.exists():
        shards = json.loads(index.read_bytes())["weight_map"].values()
    return all((folder / name).exists() for name in {"config.json", *shards})


def _cached(name: str, revision: str | None, patterns: list[str]) -> Path | None:
    from huggingface_hub import snapshot_download  # slow to import, and a folder does without

    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, local_files_only=True
            )
        )
    except (OSError, ValueError):
        return None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import hf_hub_download, model_info, snapshot_download

    try:
        # Asked first because a download that cannot reach the Hub returns a partial snapshot.
        files = model_info(name, revision=revision, timeout=_HUB_SECONDS).siblings or []
        # A mirror's listing of a branch can lag behind its files. So the commit is that of a file,
        # as it is for `transformers`, which shares the cache.
        commit = revision
        if configs := sorted(_CONFIGS.intersection(file.rfilename for file in files)):
            commit = Path(hf_hub_download(name, configs[0], revision=revision)).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))
    except Exception as error:  # the types depend on which HTTP library this release uses
        wanted = f"{name!r} at revision {revision!r}" if revision else repr(name)
        raise BatonError(
            f"the model {wanted} is not a folder, and cannot be fetched from the Hugging Face Hub "
            f"({_reason(error)}). Check the name; a private or gated model needs HF_TOKEN"
        ) from None


def _reason(error: Exception) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"{type(error).__name__}, HTTP {status}"
    return str(error).partition("\n")[0] or type(error).__name__
