"""A model's files, from a folder or from the Hugging Face Hub."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.errors import BatonError
from baton.runtime.model_formats import (
    WEIGHT_FILES,
    lists_tokenizer,
    refuse_other_formats,
    require_weights,
    weights_pattern,
)

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_CONFIGS = frozenset({"config.json", "tokenizer_config.json"})
_HUB_SECONDS = 10


def model_folder(name: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Download what is missing, with a progress bar. A cached model needs no network."""
    if (folder := local_folder(name)) is not None:
        if weights:
            refuse_other_formats(name, file_names(folder))
        return folder
    if is_path(name):
        raise BatonError(f"the model folder {name} does not exist")
    cached = _cached(name, revision)
    if cached is not None and has_tokenizer(cached) and (not weights or has_weights(cached)):
        return cached
    return _download(name, revision, weights)


def is_path(name: str) -> bool:
    """Whether it cannot be a name on the Hub."""
    return name.startswith(("/", ".", "~"))


def local_folder(name: str) -> Path | None:
    """The folder of that name, if there is one. A file in its place is refused."""
    is_file = False
    with contextlib.suppress(OSError, RuntimeError):
        if (path := Path(name).expanduser()).is_dir():
            return path.resolve()
        is_file = path.is_file()
    if name.lower().endswith(".gguf"):
        refuse_other_formats(name, [name])
    if is_file and (is_path(name) or path.name in (*WEIGHT_FILES, *_CONFIGS)):
        raise BatonError(f"{name} is a file; name the folder that holds the model's files")
    return None


def folder_on_disk(name: str, revision: str | None = None) -> Path | None:
    """A folder, or a snapshot in the Hub's cache that has a config. It asks no server."""
    if (folder := local_folder(name)) is not None or is_path(name):
        return folder
    from huggingface_hub import try_to_load_from_cache

    for config in (*sorted(_CONFIGS), "adapter_config.json"):
        with contextlib.suppress(OSError, ValueError):
            if isinstance(path := try_to_load_from_cache(name, config, revision=revision), str):
                return Path(path).parent
    return None


def hub_files(name: str, revision: str | None = None) -> list[str]:
    from huggingface_hub import model_info

    with _fetching(name, revision):
        files = model_info(name, revision=revision, timeout=_HUB_SECONDS).siblings or []
    return [file.rfilename for file in files]


def file_names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise BatonError(f"cannot read {folder}: {error.strerror}") from None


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
    return lists_tokenizer(file_names(folder))


def weight_files(folder: Path) -> list[Path]:
    """Those of the first format that is complete."""
    require_weights(str(folder), names := file_names(folder))
    missing: list[Path] = []
    for name in filter(names.__contains__, WEIGHT_FILES):
        files = _shards(folder / name) if name.endswith(".json") else [folder / name]
        if not (absent := [file for file in files if not file.exists()]):
            return files
        missing += absent
    raise BatonError(f"{missing[0]} is missing; download or copy the model again")


def has_weights(folder: Path) -> bool:
    """An interrupted download leaves a snapshot that lacks some of its shards."""
    with contextlib.suppress(BatonError):
        return bool(weight_files(folder)) and (folder / "config.json").exists()
    return False


def _shards(index: Path) -> list[Path]:
    try:
        return sorted(
            {index.parent / name for name in read_model_json(index)["weight_map"].values()}
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise BatonError(f"{index} is not an index of shards: {error!r}") from None


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download  # slow to import, and a folder does without

    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=_SMALL_FILES, local_files_only=True
            )
        )
    except (OSError, ValueError):
        return None


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    # Asked first because a download that cannot reach the Hub returns a partial snapshot.
    files = hub_files(name, revision)
    if weights or not lists_tokenizer(files):  # an adapter's tokenizer is of use by itself
        refuse_other_formats(name, files)
    patterns = list(_SMALL_FILES)
    if weights and (pattern := weights_pattern(files)):
        patterns.append(pattern)
    with _fetching(name, revision):
        # A mirror's listing of a branch can lag behind its files. So the commit is that of a file,
        # as it is for `transformers`, which shares the cache.
        commit = revision
        if configs := sorted(_CONFIGS.intersection(files)):
            commit = Path(hf_hub_download(name, configs[0], revision=revision)).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))


@contextlib.contextmanager
def _fetching(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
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
