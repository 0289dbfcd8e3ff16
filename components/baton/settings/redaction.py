"""Keeps secrets out of dumps and logs."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"

# The word ends the name: `HF_TOKEN` is a secret, and `max_tokens` and `key_path` are not.
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|credentials?|authorization|auth|headers|(\b|_|api)key)$", re.I
)
_URL_USER = re.compile(r"(?<=://)[^/\s]+@")
_URL_PARAMETER = re.compile(
    r"([?&][\w-]*(?:token|key|secret|password|sig|signature)=)[^&\s]+", re.I
)
_SHORTEST_SECRET = 8  # hiding a value such as "1" wherever it occurs would ruin the text


def redact(value: Any, environ: Mapping[str, str]) -> Any:
    """A copy without secret-named values, credentials in URLs, or the environment's secrets."""
    secrets = [
        text.strip()
        for name, text in environ.items()
        if _SECRET_NAME.search(name) and len(text.strip()) >= _SHORTEST_SECRET
    ]
    return _redact(value, secrets)


def _redact(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, Mapping):
        return {
            key: HIDDEN if _is_secret(key, item) else _redact(item, secrets)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redact(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, HIDDEN)
    return _URL_PARAMETER.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", value))


def _is_secret(key: object, value: object) -> bool:
    return bool(_SECRET_NAME.search(str(key))) and not isinstance(value, bool | None)
