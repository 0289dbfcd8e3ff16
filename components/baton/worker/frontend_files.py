"""The folder from which the frontend templates and tokenizes a worker's prompts."""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from baton.pretrained.chat_template import TEMPLATE_FILES, read_text, stored_templates
from baton.pretrained.end_tokens import configured_end_ids
from baton.pretrained.tokenizer import special_tokens
from baton.runtime import locks
from baton.runtime.hub import read_model_json
from baton.runtime.state import private_folder, user_folder
from baton.worker.model_files import ModelFiles

_EDITED_FILES = {*TEMPLATE_FILES, "generation_config.json", "tokenizer_config.json"}
_ANY_TOKEN_ID = 2**32
# The frontend lists no model without a template, and passes on only a worker's errors. So a model
# that has none gets this one, which turns every chat into a prompt that the worker refuses.
_STAND_BY_TEMPLATE = "[baton:no-chat:7f3a]"

_Json = dict[str, Any]


def frontend_folder(files: ModelFiles) -> Path:
    """It links to the model's files, and holds those that the frontend needs in another form."""
    # Dynamo takes one folder, and accepts only replicas that name the same one.
    key = os.fsencode(f"{files.model}\0{files.tokenizer_source}")
    name = f"{_readable(files.model)}-{hashlib.sha256(key).hexdigest()[:16]}"
    folder = private_folder(user_folder() / name)
    sources = {path.name: path for path in files.tokenizer_folder.iterdir()}
    sources["generation_config.json"] = files.model / "generation_config.json"
    contents = {"config.json": _config(files.model)}
    if files.end_ids != configured_end_ids(files.model):
        generation = read_model_json(sources["generation_config.json"], required=False)
        contents["generation_config.json"] = generation | {"eos_token_id": files.end_ids}
    if (tokenizer_config := _tokenizer_config(files)) is not None:
        contents["tokenizer_config.json"] = tokenizer_config
        sources = {name: path for name, path in sources.items() if name not in TEMPLATE_FILES}
    sources = {name: path for name, path in sources.items() if path.is_file()}
    sources |= {name: as_plain_text(sources[name]) for name in sources.keys() & _EDITED_FILES}
    _fill(folder, sources, contents)
    locks.keep_from_cleaners(folder)  # a frontend that starts next month will still read it
    return folder


def as_plain_text(path: Path) -> Path:
    """The file, or a copy without the byte order mark and the line ends that Windows may add.

    The frontend would put those into every prompt, or fail to read the file.
    """
    text = read_text(path).encode()
    if text == path.read_bytes():
        return path
    folder = private_folder(user_folder() / f"text-{hashlib.sha256(text).hexdigest()[:16]}")
    draft = folder.with_suffix(f".{os.getpid()}")
    draft.write_bytes(text)
    locks.keep_from_cleaners(folder)
    return draft.replace(folder / path.name)


def stand_by_prompt(files: ModelFiles) -> tuple[int, ...] | None:
    """What the frontend makes of a chat, if the model has no template."""
    if files.templates or files.tokenizer is None:
        return None
    return tuple(files.tokenizer.encode(_STAND_BY_TEMPLATE, add_special_tokens=False).ids)


def _config(model: Path) -> _Json:
    """The frontend refuses a token id past `vocab_size` without naming it. The worker names it."""
    config = read_model_json(model / "config.json") | {"vocab_size": _ANY_TOKEN_ID}
    return config | {"architectures": config.get("architectures") or []}  # it must be there


def _tokenizer_config(files: ModelFiles) -> _Json | None:
    """None if the frontend can read the tokenizer's own files as they are."""
    folder = files.tokenizer_folder
    config = read_model_json(folder / "tokenizer_config.json", required=False)
    # A template may write `bos_token`, which the frontend looks for only in this file.
    tokens = {key: text for key, text in special_tokens(folder).items() if not config.get(key)}
    template: object
    if files.templates:
        is_plain = isinstance(stored_templates(folder), str)
        if is_plain and config and not tokens:
            return None
        named = [{name: source} for name, source in files.templates.items()]
        template = files.templates["default"] if is_plain else named
    elif files.tokenizer is None:  # the worker could not recognise the stand-by prompt
        return None
    else:
        template = _STAND_BY_TEMPLATE
    return config | tokens | {"chat_template": template}


def _fill(folder: Path, sources: dict[str, Path], contents: dict[str, _Json]) -> None:
    """Replicas do this side by side, so each file is replaced in one step."""
    draft = folder.with_suffix(f".{os.getpid()}")
    for name in sources.keys() | contents.keys():
        draft.unlink(missing_ok=True)
        if name in contents:
            draft.write_text(json.dumps(contents[name]))
        else:
            draft.symlink_to(sources[name])
        draft.replace(folder / name)
    for path in folder.iterdir():  # the model's folder may have changed since the last start
        if path.name not in sources and path.name not in contents:
            with contextlib.suppress(FileNotFoundError):
                path.unlink()


def _readable(model: Path) -> str:
    """The end of the path, for an error that shows two of these folders' names."""
    return re.sub(r"\W+", "-", str(model), flags=re.ASCII)[-100:].strip("-")
