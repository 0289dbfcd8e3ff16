"""The files from which the frontend templates and tokenizes a worker's prompts."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import msgspec

from baton.contract import Sampling
from baton.errors import BatonError
from baton.runtime.hub import has_tokenizer, model_folder
from baton.runtime.state import private_folder, user_folder
from baton.settings.worker import WorkerSettings
from baton.worker.requests import model_defaults

_MODEL_FILES = ("config.json", "generation_config.json")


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
    return model if tokenizer == model else _combined(model, tokenizer)


def sampling_defaults(folder: Path) -> Sampling:
    path = folder / "generation_config.json"
    if not path.exists():
        return Sampling()
    try:
        return model_defaults(msgspec.convert(json.loads(path.read_bytes()), dict))
    except (ValueError, msgspec.ValidationError) as error:
        raise BatonError(f"{path} is not a valid generation config: {error}") from None


def _combined(model: Path, tokenizer: Path) -> Path:
    # Dynamo takes one folder, and accepts only replicas that name the same one.
    digest = hashlib.sha256(os.fsencode(f"{model}\0{tokenizer}")).hexdigest()[:16]
    folder = private_folder(user_folder() / f"model-{digest}")
    files = [path for path in tokenizer.iterdir() if path.name not in _MODEL_FILES]
    for path in files + [model / name for name in _MODEL_FILES]:
        if path.is_file():
            with contextlib.suppress(FileExistsError):
                (folder / path.name).symlink_to(path)
    return folder
