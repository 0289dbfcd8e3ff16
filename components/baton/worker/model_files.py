"""Reads a model's small files, and refuses those from which no engine could serve."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from baton.contract import Sampling
from baton.errors import BatonError
from baton.pretrained.chat_template import NO_TEMPLATE, check_syntax, read_templates, read_text
from baton.pretrained.end_tokens import end_token_ids, vocab_size
from baton.pretrained.tokenizer import (
    OTHER_TOKENIZER,
    is_tiktoken,
    load_tokenizer,
    with_tokenizer_json,
)
from baton.runtime.hub import file_names, has_tokenizer, model_folder, read_model_json
from baton.runtime.model_formats import refuse_other_formats
from baton.settings.worker import WorkerSettings
from baton.worker.parsers import Parsers, choose_parsers
from baton.worker.serving.dynamo_request import model_defaults

# A tiktoken file lacks the regex that splits text. The frontend knows that of these models.
_TIKTOKEN_TYPES = ("kimi", "deepseek_v3")


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    tokenizer_source: Path
    tokenizer_folder: Path  # the source, or its converted copy
    tokenizer: Tokenizer | None  # None for tiktoken's format, which only the frontend reads
    templates: dict[str, str]  # the folder's own
    end_ids: list[int]
    sampling_defaults: Sampling
    notices: list[str]
    parsers: Parsers
    templates_in_use: dict[str, str]  # the custom one, if there is one


def model_and_tokenizer(settings: WorkerSettings) -> tuple[Path, Path]:
    """The two folders, which are mostly one. No weights are downloaded."""
    model = model_folder(settings.model, settings.revision, weights=False)
    require_model(model, settings)
    if settings.tokenizer and settings.tokenizer != settings.model:
        return model, model_folder(settings.tokenizer, weights=False)
    return model, model


def require_model(folder: Path, settings: WorkerSettings) -> None:
    names = file_names(folder)
    if "config.json" not in names or not has_tokenizer(folder):
        refuse_other_formats(settings.model, names)
    if "config.json" not in names:
        raise BatonError(
            f"{folder} has no config.json, so it is not a Hugging Face model; name a folder that "
            "save_pretrained() wrote"
        )


def read_model_files(model: Path, source: Path, settings: WorkerSettings) -> ModelFiles:
    model_type = read_model_json(model / "config.json").get("model_type")
    if not has_tokenizer(source):
        raise BatonError(f"{source} has no tokenizer.json; name a tokenizer with --tokenizer")
    if is_tiktoken(source) and not str(model_type).startswith(_TIKTOKEN_TYPES):
        raise BatonError(
            f"{source} has its tokenizer only in tiktoken's format, which does not say how to "
            f"split text for a model of the type {model_type}; {OTHER_TOKENIZER}"
        )
    folder = with_tokenizer_json(source)
    tokenizer = None if is_tiktoken(folder) else load_tokenizer(folder)
    templates, end_ids = read_templates(folder), end_token_ids(model, folder, tokenizer)
    notices = list(_vocabulary_notices(vocab_size(model), tokenizer, end_ids))
    in_use = templates
    if (custom := settings.custom_jinja_template) is not None:
        in_use = dict.fromkeys(("default", "tool_use"), read_text(custom))
        check_syntax(in_use["default"], custom)
    elif "chat" in settings.endpoint_types:
        for template in set(templates.values()):
            check_syntax(template, source)
        if not templates:
            notices.append(f"Chat requests will be refused: {NO_TEMPLATE}")
    defaults = sampling_defaults(model)
    parsers = choose_parsers(settings, in_use, tokenizer)
    return ModelFiles(
        model, source, folder, tokenizer, templates, end_ids, defaults, notices, parsers, in_use
    )


def sampling_defaults(folder: Path) -> Sampling:
    path = folder / "generation_config.json"
    if not path.exists():
        return Sampling()
    try:
        return model_defaults(read_model_json(path))
    except msgspec.ValidationError as error:
        raise BatonError(f"{path} is not a valid generation config: {error}") from None


def _vocabulary_notices(
    rows: int | None, tokenizer: Tokenizer | None, end_ids: list[int]
) -> Iterator[str]:
    if tokenizer is None:
        return
    if rows is not None and (tokens := tokenizer.get_vocab_size()) > rows:
        yield (
            f"The tokenizer has {tokens:,} tokens and the model only {rows:,}, so a prompt with "
            "one of the others will be refused"
        )
    if not end_ids:
        yield (
            "The model has no end token, so its answers run to their limit; set eos_token_id in "
            "its generation_config.json"
        )
