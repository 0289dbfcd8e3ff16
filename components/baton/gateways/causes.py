"""Finds the cause of a refusal for which the frontend names none."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator
from typing import Annotated, Any, NoReturn

import msgspec

from baton.gateways.fields.body import Fields
from baton.gateways.refusal import CONTEXT_CODE, RefusalError, context_message
from baton.gateways.retries.retrier import Retrier
from baton.gateways.route_checks import count_input_tokens
from baton.gateways.routes import CHAT, COMPLETIONS, MESSAGES
from baton.gateways.served_models import ServedModels
from baton.runtime.gateway_link import ModelInfo

_NO_CAUSE = "Invalid request"
_WRONG_TYPE = "Failed to deserialize"
_ADDRESS = re.compile(r"(?!data:)[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_REFUSED_ADDRESS = (
    "the address of an image was refused: its host must be a name, with a public address and no "
    "port. Send the image as a data: URL, or start the workers with --allow-private-media-urls"
)
_WORKER_IDS = ("backend_instance_id", "prefill_worker_id", "decode_worker_id")
_SHORT_TEXT = 64
_LONGEST_CAUSE = 500

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Small = Annotated[int, msgspec.Meta(ge=0, lt=2**8)]
_Objects = list[dict[str, Any]]
_NUMBERS = ("temperature", "top_p", "min_p")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_SWITCHES = (
    *("stream", "echo", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output"),
    *("parallel_tool_calls", "add_generation_prompt", "continue_final_message"),
)
_COUNTS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens")
_TYPES: dict[str, Any] = {
    **dict.fromkeys((*_NUMBERS, *_PENALTIES), float),
    **dict.fromkeys(_SWITCHES, bool),
    **dict.fromkeys((*_COUNTS, "prompt_logprobs"), _Count),
    **dict.fromkeys(("n", "best_of", "top_logprobs"), _Small),
    **dict.fromkeys(("model", "user", "guided_regex", "guided_grammar"), str),
    **dict.fromkeys(("messages", "tools"), _Objects),
    **dict.fromkeys(("response_format", "stream_options", "nvext"), dict),
    "top_k": Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)],
    "seed": Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)],
    "stop": str | list[str | int],
    "guided_choice": list[str],
}
_TYPES_BY_ROUTE: dict[str, dict[str, Any]] = {
    CHAT: {"logprobs": bool},
    COMPLETIONS: {"logprobs": _Small, "prompt": str | list[str | _Count | list[_Count]]},
}
# Words in the names of the frontend's own types.
_FIELDS_OF_TYPES = {"ToolChoice": "tool_choice", "MessageContent": "messages"}


class _TemplateRefusalError(Exception):
    pass


class Causes:
    def __init__(self, retrier: Retrier, models: ServedModels) -> None:
        self._retrier = retrier
        self._models = models

    async def explain(self, refusal: RefusalError, path: str, fields: Fields) -> None:
        """Put the cause into the refusal, if it lacks one and one is found."""
        if refusal.status == 501 and refusal.message.startswith("Validation:"):
            refusal.status = 400  # it names a field that is not supported
        elif refusal.message.startswith(_WRONG_TYPE):
            _name_field(refusal, path, fields)
        elif refusal.message == _NO_CAUSE:
            body = {name: fields.get(name) for name in fields.raw}
            _, info = await self._models.get(body["model"])
            if info and path == MESSAGES and (asked := await self._overflow(body, info)):
                # Anthropic's clients know this error by its first words.
                refusal.message = f"prompt is too long. {context_message(info.max_seq_len, asked)}"
                refusal.code = CONTEXT_CODE
            elif pins := [name for name in _WORKER_IDS if name in (body.get("nvext") or ())]:
                refusal.message = f"nvext.{' or '.join(pins)} names no worker that serves now"
                refusal.param = "nvext"
            elif path != COMPLETIONS and (
                cause := await asyncio.to_thread(_cause_in_messages, body, info)
            ):
                refusal.message, refusal.param = cause[:_LONGEST_CAUSE], "messages"

    async def _overflow(self, body: dict[str, Any], info: ModelInfo) -> str | None:
        """What the request asked for, if it is too long. This route's errors have no numbers."""
        with contextlib.suppress(RefusalError):
            total = await count_input_tokens(self._retrier, MESSAGES, body) + body["max_tokens"]
            return f"{total} tokens" if total > info.max_seq_len else None
        without_tools = {name: value for name, value in body.items() if "tool" not in name}
        try:
            await count_input_tokens(self._retrier, MESSAGES, _shortened(without_tools))
        except RefusalError:
            return None
        return f"a prompt of {info.max_seq_len} tokens or more"


def _name_field(refusal: RefusalError, path: str, fields: Fields) -> None:
    """The frontend says what it expected, but not of which field."""
    try:
        for name, kind in (_TYPES | _TYPES_BY_ROUTE.get(path, {})).items():
            fields.get(name, kind)
    except RefusalError as fault:
        refusal.message, refusal.param = fault.message, fault.param
        return
    for words, name in _FIELDS_OF_TYPES.items():
        if words in refusal.message:
            refusal.message, refusal.param = f"{name} is invalid: {refusal.message}", name


def _shortened(value: Any) -> Any:
    """The same request with its texts cut short, and with only the ends of a long history."""
    if isinstance(value, dict):
        return {k: v if k in ("model", "source") else _shortened(v) for k, v in value.items()}
    if isinstance(value, list):
        skipped = max(0, len(value) - 4) // 2 * 2  # an even number, so that roles still alternate
        return [_shortened(each) for each in value[:2] + value[2 + skipped :]]
    return value[:_SHORT_TEXT] if isinstance(value, str) else value


def _cause_in_messages(body: dict[str, Any], info: ModelInfo | None) -> str | None:
    messages = body.get("messages") or body.get("input")
    failure = _template_failure(body, messages, info) if info and info.templates else None
    if isinstance(failure, _TemplateRefusalError):
        return f"the model's chat template refused the messages: {failure}"
    if any(_ADDRESS.match(url) for url in _image_urls(messages)):
        return _REFUSED_ADDRESS
    return f"the model's chat template failed on the messages: {failure}" if failure else None


def _template_failure(body: dict[str, Any], messages: Any, info: ModelInfo) -> Exception | None:
    from baton.pretrained.chat_template import compile_template

    def refuse(message: str) -> NoReturn:
        raise _TemplateRefusalError(message)

    if system := body.get("system") or body.get("instructions"):
        messages = [{"role": "system", "content": system}, *_as_list(messages)]
    variables = {
        "messages": [_with_plain_text(message) for message in _as_list(messages)],
        "tools": body.get("tools"),
        "add_generation_prompt": True,
        "raise_exception": refuse,
        "strftime_now": time.strftime,
    }
    template = info.templates["tool_use" if body.get("tools") else "default"]
    try:
        given = body.get("chat_template_kwargs") or {}
        compile_template(template).render(given | info.special_tokens | variables)
    except Exception as error:  # a template is a program, and may raise anything
        return error
    return None


def _as_list(messages: Any) -> list[Any]:
    return messages if isinstance(messages, list) else [{"role": "user", "content": messages}]


def _with_plain_text(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": "\n".join(part.get("text") or "" for part in parts)}


def _image_urls(messages: Any) -> Iterator[str]:
    for message in _as_list(messages):
        for part in parts if isinstance(parts := message.get("content"), list) else ():
            source = part.get("image_url") or part.get("source")
            if isinstance(url := source.get("url") if isinstance(source, dict) else source, str):
                yield url
