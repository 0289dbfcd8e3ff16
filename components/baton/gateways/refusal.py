"""An error for a client. Each protocol renders it in its own shape."""

import contextlib
from typing import Self

import msgspec


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message

    @classmethod
    def from_reply(cls, status: int, body: bytes) -> Self:
        """From the frontend's error reply, or the error event of its stream."""
        with contextlib.suppress(ValueError, AttributeError, KeyError, TypeError):
            reply = msgspec.json.decode(body)
            error = reply.get("error", reply)
            if isinstance(error, str):
                return cls(status, error)
            code = error.get("code")
            is_status = isinstance(code, int) and 400 <= code < 600
            message = str(error["message"])
            if details := error.get("details"):  # the numbers, for a prompt that is too long
                message += f": {msgspec.json.encode(details).decode()}"
            return cls(code if is_status else status, message)
        return cls(status, body.decode(errors="replace").strip() or f"HTTP {status}")
