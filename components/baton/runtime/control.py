"""The token that guards a deployment's control calls, and the caller's side of such a call."""

import contextlib
import http.client
import json
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from baton.errors import BatonError
from baton.runtime.fetch import fetch
from baton.runtime.members import Member
from baton.runtime.state import StateDir

TOKEN_VARIABLE = "BATON_CONTROL_TOKEN"

_TOKEN = re.compile(r"[!-~]{16,1024}")  # fit for a header, and too long to guess
_TOKEN_FILE = "control-token"
_CALL_SECONDS = 90  # an engine takes a call between two steps


class NoAnswerError(BatonError):
    """The process could not be reached, so it has refused nothing."""


def control_token(state_dir: StateDir) -> str:
    """The one in the environment, or else the state directory's, which its first user makes."""
    place, token = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        path = state_dir.graph / _TOKEN_FILE
        try:
            place, token = str(path), _stored_token(state_dir, path)
        except OSError as error:
            raise BatonError(f"cannot use {path}: {error.strerror}") from None
    if not _TOKEN.fullmatch(token):
        raise BatonError(f"{place}: a token has 16 to 1,024 ASCII characters and no space")
    return token


def keep_token(state_dir: StateDir, token: str) -> None:
    """Make a cluster's token this directory's, for the commands that are run on this node."""
    _draft(state_dir, token).replace(state_dir.graph / _TOKEN_FILE)


def _stored_token(state_dir: StateDir, path: Path) -> str:
    if not path.exists():
        draft = _draft(state_dir, secrets.token_urlsafe(32))
        with contextlib.suppress(FileExistsError):  # of several that race, the first wins
            os.link(draft, path)
        draft.unlink()
    return path.read_text(errors="replace").strip()


def _draft(state_dir: StateDir, token: str) -> Path:
    draft = state_dir.graph / f"token-{secrets.token_hex(8)}"
    draft.touch(0o600)
    draft.write_text(token)
    return draft


def call_worker(
    worker: Member, token: str, name: str, arguments: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return once the call has taken effect. Raise `BatonError` with the reason if it has not."""
    if worker.control_url is None:
        raise BatonError(f"{worker.name} is {worker.state}, and takes no calls")
    url = f"{worker.control_url}/control/{name}"
    return call(worker.name, url, token, arguments, _CALL_SECONDS)


def call(
    who: str, url: str, token: str, arguments: Mapping[str, Any] | None, seconds: float | None
) -> dict[str, Any]:
    try:
        status, text = fetch(
            url,
            seconds,
            json.dumps(arguments or {}),
            {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        )
        answer = dict(json.loads(text))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise NoAnswerError(f"{who} did not answer: {error}") from None
    if status == 503:
        raise NoAnswerError(f"{who} could not answer: {answer.get('error')}")
    if status != 200:
        advice = f"; {TOKEN_VARIABLE} must be as it was when that started" if status == 401 else ""
        raise BatonError(f"{who} refused: {answer.get('error')}{advice}")
    return answer
