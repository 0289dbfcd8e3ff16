"""The files from which the frontend templates and tokenizes a worker's prompts."""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from baton.contract import Sampling
from baton.errors import BatonError
from baton.runtime import locks
from baton.runtime.hub import has_tokenizer, model_folder, read_model_json
from baton.runtime.state import private_folder, user_folder
from baton.settings.worker import WorkerSettings
from baton.worker.serving.dynamo_request import model_defaults

_MODEL_FILES = ("config.json", "generation_config.json")
_ANY_TOKEN_ID = 2**32


def frontend_files(settings: WorkerSettings) -> Path:
    """A folder with the model's config and the tokenizer that the settings ask for."""
    model = model_folder(settings.model, settings.revision, weights=False)
    if not (model / "config.json").is_file():
        raise BatonError(f"{model} has no config.json, so it is not a Hugging Face model")
    tokenizer = model
    if settings.tokenizer not in (None, settings.model):
        tokenizer = model_folder(settings.tokenizer or "", weights=False)
    if not has_tokenizer(tokenizer):
        raise BatonError(f"{tokenizer} has no tokenizer.json; name a tokenizer with --tokenizer")
    return _combined(model, tokenizer)


def sampling_defaults(folder: Path) -> Sampling:
    path = (folder / "generation_config.json").resolve()  # an error names the user's own file
    if not path.exists():
        return Sampling()
    try:
        return model_defaults(read_model_json(path))
    except msgspec.ValidationError as error:
        raise BatonError(f"{path} is not a valid generation config: {error}") from None


def _combined(model: Path, tokenizer: Path) -> Path:
    # Dynamo takes one folder, and accepts only replicas that name the same one.
    digest = hashlib.sha256(os.fsencode(f"{model}\0{tokenizer}")).hexdigest()[:16]
    folder = private_folder(user_folder() / f"{_readable(model)}-{digest}")
    files = [path for path in tokenizer.iterdir() if path.name not in _MODEL_FILES]
    for path in [*files, model / "generation_config.json"]:
        if path.is_file():
            with contextlib.suppress(FileExistsError):
                (folder / path.name).symlink_to(path)
    draft = folder.with_suffix(f".{os.getpid()}")  # replicas write the same file side by side
    draft.write_text(json.dumps(_frontend_config(model / "config.json")))
    draft.replace(folder / "config.json")
    locks.keep_from_cleaners(folder)  # a frontend that starts next month will still read it
    return folder


def _readable(model: Path) -> str:
    """The end of the path, for an error that shows two of these folders' names."""
    return re.sub(r"\W+", "-", str(model), flags=re.ASCII)[-100:].strip("-")


def _frontend_config(path: Path) -> dict[str, Any]:
    """The frontend refuses a token id past `vocab_size` without naming it. The worker names it."""
    return read_model_json(path) | {"vocab_size": _ANY_TOKEN_ID}
