"""An error for a client. Each protocol renders it in its own shape."""

import contextlib
from typing import Any, Self

import msgspec

from baton.runtime.gateway_link import QUEUE_FULL_MESSAGE, REFUSED_BY_PATTERN


class RefusalError(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        """`code` is OpenAI's word for the cause, and `param` is the field that is at fault."""
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        # These hold what a frontend sent, if the error is its own.
        self.reply: dict[str, Any] = {}
        self.headers: list[tuple[str, str]] = []
        self.events = b""  # with which it ended a stream
        self._source = "gateway"

    @property
    def source(self) -> str | None:
        """Who refused: the gateway, the frontend, or a worker, by its role if it gave that."""
        if self.status == 500 and self._source == "frontend":  # it hides whose fault that was
            return None
        return "worker" if self.message.endswith(QUEUE_FULL_MESSAGE) else self._source

    @classmethod
    def from_reply(cls, status: int, body: bytes) -> Self:
        """From the frontend's error reply, or the error event of its stream."""
        refusal = cls._parse(status, body)
        roles = REFUSED_BY_PATTERN.findall(refusal.message)
        refusal._source = roles[-1] if roles else "frontend"
        refusal.message = REFUSED_BY_PATTERN.sub("", refusal.message)
        return refusal

    @classmethod
    def _parse(cls, status: int, body: bytes) -> Self:
        with contextlib.suppress(ValueError, AttributeError, KeyError, TypeError):
            reply = msgspec.json.decode(body)
            error = reply.get("error", reply)
            if isinstance(error, str):
                return cls(status, error)
            code = error.get("code")
            is_status = isinstance(code, int) and 400 <= code < 600
            refusal = cls(
                code if is_status else status,
                str(error["message"]),
                code=code if isinstance(code, str) else None,
                param=error.get("param"),
            )
            refusal.reply = reply
            details = error.get("details") or {}
            if details.get("type") == "context_length":
                refusal.message = context_message(details["limit"], f"{details['actual']} tokens")
                refusal.code = CONTEXT_CODE
            return refusal
        return cls(status, body.decode(errors="replace").strip() or f"HTTP {status}")


class FrontendLostError(RefusalError):
    """No frontend could be reached, or one broke off its answer."""


CONTEXT_CODE = "context_length_exceeded"


def context_message(limit: int, requested: str) -> str:
    """Clients such as LiteLLM know this error by OpenAI's words for it."""
    return (
        f"This model's maximum context length is {limit} tokens. However, you requested "
        f"{requested}. Please reduce the length of the prompt or of the completion."
    )


def invalid(param: str, message: str) -> RefusalError:
    return RefusalError(400, message, param=param)
