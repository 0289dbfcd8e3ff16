"""A tokenizer's chat templates, from each place where a folder may keep them."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from baton.errors import BatonError
from baton.runtime.hub import read_model_json

if TYPE_CHECKING:
    import jinja2

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")

_NAMED_FOLDER = "additional_chat_templates"
_GENERATION_TAG = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")  # it only marks text


def no_template_message(instead: str, option: str) -> str:
    return (
        "the model has no chat template, as is usual for a base model, so it cannot chat. "
        f"Use {instead}, or give it a template with {option}"
    )


NO_TEMPLATE = no_template_message("/v1/completions", "the workers' --custom-jinja-template FILE")


def read_templates(folder: Path) -> dict[str, str]:
    """`default` and `tool_use`, which is for a chat with tools. Empty if there is no default."""
    stored = stored_templates(folder)
    named = {"default": stored} if isinstance(stored, str) else stored
    if not (default := named.get("default")):
        return {}
    return {"default": default, "tool_use": named.get("tool_use") or default}


def stored_templates(folder: Path) -> str | dict[str, str]:
    """One template, or several by name. The first place that has any counts."""
    named = {path.stem: read_text(path) for path in folder.glob(f"{_NAMED_FOLDER}/*.jinja")}
    if (path := folder / "chat_template.jinja").exists():
        stored: str | dict[str, str] = read_text(path)
    else:
        stored = _in_json(folder / "chat_template.json")
        stored = stored or _in_json(folder / "tokenizer_config.json")
    if not named:
        return stored
    return ({"default": stored} if isinstance(stored, str) else stored) | named


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BatonError(f"cannot read {path} as UTF-8 text: {error}") from None


def check_syntax(template: str, place: Path) -> None:
    """The frontend would only log the mistake, and never list the model."""
    import jinja2

    try:
        _parse(template)
    except jinja2.TemplateSyntaxError as error:
        raise BatonError(
            f"the chat template in {place} is not valid Jinja, at its line {error.lineno}: "
            f"{str(error.message).rstrip('.')}; mend it, or give another with "
            "--custom-jinja-template"
        ) from None


def compile_template(template: str) -> "jinja2.Template":
    return _environment().from_string(_parse(template))


def reads_variable(template: str, name: str) -> bool:
    """False for a template that is not valid Jinja, which renders nothing."""
    import jinja2

    try:
        uses = _parse(template).find_all(jinja2.nodes.Name)
    except jinja2.TemplateSyntaxError:
        return False
    return any(use.name == name and use.ctx == "load" for use in uses)


def _parse(template: str) -> "jinja2.nodes.Template":
    return _environment().parse(_GENERATION_TAG.sub("", template))


def _environment() -> "jinja2.Environment":
    from jinja2.sandbox import SandboxedEnvironment

    environment = SandboxedEnvironment(extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do"])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **options)
    return environment


def _in_json(path: Path) -> str | dict[str, str]:
    given = read_model_json(path, required=False).get("chat_template") or {}
    try:
        if not isinstance(given, list):
            return given if isinstance(given, str) else msgspec.convert(given, dict[str, str])
        entries = msgspec.convert(given, list[dict[str, str]])
    except msgspec.ValidationError as error:
        raise BatonError(f"chat_template in {path} is not valid: {error}") from None
    named: dict[str, str] = {}
    for entry in entries:  # transformers writes the first form, and Dynamo reads the second
        is_pair = entry.keys() >= {"name", "template"}
        named |= {entry["name"]: entry["template"]} if is_pair else entry
    return named
