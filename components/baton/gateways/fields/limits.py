"""Refuses a body on which the frontend would spend gigabytes. Pure.

The frontend takes about 170 bytes for each character that it tokenizes, and a kilobyte for each
list or object, before it checks any limit of its own.
"""

import re
from typing import Any

from baton.contract.limits import MAX_LISTED_TOKENS
from baton.gateways.fields.body import Fields
from baton.gateways.refusal import CONTEXT_CODE, RefusalError, context_message, invalid

MAX_ITEMS = 2**18  # strings, keys, lists and objects
MAX_VALUES = 2**22  # numbers too, such as token ids
MAX_SALT_BYTES = 4096
MAX_OPTION_BYTES = 2**22  # all but the prompt, counted once for each prompt of a list
MAX_TEXT = 2**23  # the characters of all of a list's prompts
TEXT_PER_TOKEN = 16  # of the context; real text has about 4
FREE_TEXT = 2**20  # so much is left to the frontend whatever the context

_PROMPT_FIELDS = ("prompt", "messages", "input", "system", "instructions", "tools")
_PART_LISTS = ("content", "output")
_MEDIA_TYPES = ("image_url", "image", "input_image", "input_audio", "audio_url", "video_url")
_MEDIA_FIELDS = ("image_url", "source", "input_audio", "audio_url", "video_url")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SMALL_OPTIONS = MAX_OPTION_BYTES // 128  # the frontend takes no more prompts


def check_structure(body: bytes) -> None:
    """This comes before any parsing, and bounds what that takes."""
    if len(body) <= MAX_ITEMS or _fits(body, body.count(b'"') // 2):
        return
    # Text may hold commas and brackets too, so count again without it.
    if not _fits(*_STRING.subn(b"", body, count=MAX_ITEMS + 1)):
        raise RefusalError(
            413,
            f"the body has more than the limit of {MAX_ITEMS} strings, lists and objects, or of "
            f"{MAX_VALUES} values",
        )


def _fits(text: bytes, num_strings: int) -> bool:
    items = num_strings + text.count(b"[") + text.count(b"{")
    return items <= MAX_ITEMS and text.count(b",") < MAX_VALUES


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


def check_text(fields: Fields, max_seq_len: int | None) -> None:
    shared = sum(
        _text_size(fields.get(name), "" if name in ("messages", "input") else name)
        for name in _PROMPT_FIELDS
        if name != "prompt"
    )
    sizes = [shared + _text_size(prompt, "prompt") for prompt in _prompts(fields)]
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


def _text_size(value: Any, key: str) -> int:
    """The characters that a template may write, which are all but those of images."""
    size, unread = 0, [(value, key)]  # each with the key that it lies under, or "" for a message
    while unread:
        item, key = unread.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, list):
            unread += ((each, key) for each in item if not isinstance(each, int))
        elif isinstance(item, dict):
            size += sum(map(len, item))
            is_media = key in _PART_LISTS and item.get("type") in _MEDIA_TYPES
            for name, each in item.items():
                if not (is_media and name in _MEDIA_FIELDS):
                    # Below any other key lies what a template writes out, such as a tool's input.
                    unread.append((each, name if key in ("", *_PART_LISTS) else key))
    return size
