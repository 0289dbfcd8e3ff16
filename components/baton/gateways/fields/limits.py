"""Refuses a body on which the frontend would spend gigabytes. Pure.

It takes about 170 bytes for each character that it tokenizes, before it checks any limit itself.
"""

from typing import Any

from baton.contract.limits import MAX_LISTED_TOKENS
from baton.gateways.fields.body import Fields
from baton.gateways.refusal import CONTEXT_CODE, RefusalError, context_message, invalid
from baton.runtime.gateway_link import TEXT_ONLY_MESSAGE, ModelInfo

MAX_SALT_BYTES = 4096
MAX_OPTION_BYTES = 2**22  # all but the prompt, counted once for each prompt of a list
MAX_TEXT = 2**23  # the characters of all of a list's prompts
TEXT_PER_TOKEN = 16  # of the context; real text has about 4
FREE_TEXT = 2**20  # so much is left to the frontend whatever the context

_PROMPT_FIELDS = ("prompt", "messages", "input", "system", "instructions", "tools")
_MESSAGE_FIELDS = ("messages", "input")
_PART_LISTS = ("content", "output")
_IMAGE_FIELDS = {"image_url": "image_url", "input_image": "image_url", "image": "source"}  # by type
_SMALL_OPTIONS = MAX_OPTION_BYTES // 128  # the frontend takes no more prompts


def check_options(fields: Fields) -> None:
    if len(fields.raw.get("cache_salt", b"")) > MAX_SALT_BYTES or _has_long_inner_salt(fields):
        raise invalid(
            "cache_salt", f"cache_salt is longer than the limit of {MAX_SALT_BYTES} bytes"
        )
    if bytes(fields.raw.get("bad_words_token_ids", b"")).count(b",") >= 2 * MAX_LISTED_TOKENS:
        message = f"bad_words_token_ids has more than the limit of {MAX_LISTED_TOKENS} tokens"
        raise invalid("bad_words_token_ids", message)
    sizes = {name: len(raw) for name, raw in fields.raw.items() if name not in _PROMPT_FIELDS}
    size = sum(sizes.values()) + sum(map(len, sizes))
    if size > _SMALL_OPTIONS and size * len(_prompts(fields)) > MAX_OPTION_BYTES:
        largest = max(sizes, key=sizes.__getitem__)[:100]
        raise invalid(
            largest,
            f"{largest} is too large: the fields beside the prompt have a limit of "
            f"{MAX_OPTION_BYTES} bytes, counted once for each prompt",
        )


def has_long_text(fields: Fields) -> bool:
    return sum(len(fields.raw.get(name, b"")) for name in _PROMPT_FIELDS) > FREE_TEXT


def check_text(fields: Fields, info: ModelInfo | None) -> None:
    max_seq_len, shared = info.max_seq_len if info else None, 0
    for name in _PROMPT_FIELDS[1:]:
        size, has_image = _text_size(fields.get(name), "" if name in _MESSAGE_FIELDS else name)
        shared += size
        if has_image and info and not info.takes_images:  # its template may write the image as text
            raise invalid(name, TEXT_ONLY_MESSAGE)
    sizes = [shared + _text_size(prompt, "prompt")[0] for prompt in _prompts(fields)]
    if max_seq_len and max(sizes) > (limit := max(FREE_TEXT, TEXT_PER_TOKEN * max_seq_len)):
        requested = f"a prompt of {max(sizes)} characters, and the limit for those is {limit}"
        raise RefusalError(400, context_message(max_seq_len, requested), code=CONTEXT_CODE)
    if sum(sizes) > max(MAX_TEXT, TEXT_PER_TOKEN * (max_seq_len or 0)):
        raise RefusalError(413, f"the prompts have more than the limit of {MAX_TEXT} characters")


def _has_long_inner_salt(fields: Fields) -> bool:
    if not MAX_SALT_BYTES < len(fields.raw.get("nvext", b"")) <= MAX_OPTION_BYTES:
        return False
    return len(str(fields.get("nvext", dict).get("cache_salt"))) > MAX_SALT_BYTES


def _prompts(fields: Fields) -> list[Any]:
    prompt = fields.get("prompt")
    is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_list else [prompt]


def _text_size(value: Any, key: str) -> tuple[int, bool]:
    """The characters that a template may write, which leave out images, and whether it has one."""
    size, has_image = 0, False
    unread = [(value, key)]  # each with the key that it lies under, or "" for a message
    while unread:
        item, key = unread.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, list):
            unread += ((each, key) for each in item if not isinstance(each, int))
        elif isinstance(item, dict):
            size += sum(map(len, item))
            image = _IMAGE_FIELDS.get(str(item.get("type"))) if key in _PART_LISTS else None
            has_image |= image is not None
            for name, each in item.items():
                # Below any other key lies what a template writes out, such as a tool's input.
                if name != image:
                    unread.append((each, name if key in ("", *_PART_LISTS) else key))
    return size, has_image
