"""From prompts and conversations to token ids, by the rules of the HTTP API."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from baton.api.json_values import to_json_value
from baton.errors import BatonError
from baton.pretrained.chat_template import no_template_message, read_templates, read_text
from baton.pretrained.end_tokens import end_token_ids
from baton.pretrained.tokenizer import encode_prompt, load_tokenizer

_PROBE = "a probe of the template"


class PromptEncoder:
    def __init__(self, model: Path, tokenizer: Path, template: Path | None) -> None:
        self._folder = tokenizer
        self._template = read_text(template) if template else None
        self.tokenizer = load_tokenizer(tokenizer)
        self.eos_ids = sorted(end_token_ids(model, tokenizer, self.tokenizer))

    def encode(self, prompt: object) -> tuple[int, ...]:
        """Text gets the special tokens that the tokenizer adds, and token ids get none."""
        if isinstance(prompt, str):
            return tuple(encode_prompt(self.tokenizer, _valid(prompt)))
        try:
            return msgspec.convert(to_json_value(prompt, "a prompt"), tuple[int, ...])
        except msgspec.ValidationError as error:
            raise BatonError(f"a prompt is text or a list of token ids: {error}") from None

    def encode_chat(self, messages: object, variables: Mapping[str, Any] | None) -> tuple[int, ...]:
        """The prompt for the assistant's next turn. It has only what the template writes."""
        conversation = _conversation(messages)
        if self._needs_parts:
            conversation = list(map(_in_parts, conversation))
        text = _valid(self._render(conversation, variables))
        return tuple(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def _render(self, conversation: object, variables: Mapping[str, Any] | None) -> str:
        options = {"add_generation_prompt": True, **(variables or {})}
        template = self._templates["tool_use" if options.get("tools") else "default"]
        try:
            text = self._hf_tokenizer.apply_chat_template(
                conversation, chat_template=template, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BatonError(f"the chat template failed: {error}") from None
        return str(text)

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates read only a list of parts, and drop a string in silence."""

        def shows(message: dict[str, Any]) -> bool:
            try:
                return _PROBE in self._render([message], None)
            except BatonError:
                return False

        probe = {"role": "user", "content": _PROBE}
        return not shows(probe) and shows(_in_parts(probe))

    @functools.cached_property
    def _hf_tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast  # slow, and only a chat needs it

        # The folder may keep its templates in a form that only Dynamo reads.
        template = self._templates["default"]
        return PreTrainedTokenizerFast.from_pretrained(self._folder, chat_template=template)

    @functools.cached_property
    def _templates(self) -> dict[str, str]:
        if self._template:
            return {"default": self._template, "tool_use": self._template}
        if templates := read_templates(self._folder):
            return templates
        raise BatonError(no_template_message("generate()", "custom_jinja_template=FILE"))


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BatonError(f"the text is not valid Unicode: {error}") from None
    return text


def _conversation(messages: object) -> list[dict[str, Any]]:
    conversation = to_json_value(messages, "messages")
    if not (
        isinstance(conversation, list) and conversation and all(map(_is_message, conversation))
    ):
        raise BatonError(
            'a conversation is a list of messages: [{"role": "user", "content": "Hi"}]'
        )
    for message in conversation:
        if isinstance(parts := message.get("content"), list):
            message["content"] = _joined(parts)
    return conversation


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or bool(message.get("tool_calls")))
    )


def _joined(parts: Sequence[Any]) -> str:
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise BatonError("`LLM` takes only text; for images, run a graph with `baton.serve`")
    return "\n".join(part["text"] for part in parts)
