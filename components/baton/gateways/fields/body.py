"""A request's fields. Each stays as it was written until it is asked for. Pure."""

import json
from typing import Any

import msgspec

from baton.gateways.fields.structure import check_structure
from baton.gateways.refusal import RefusalError, invalid

_LONGEST_SHOWN = 40
_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Fields:
    def __init__(self, body: bytes) -> None:
        """Like the frontend, it forgives bytes that are not UTF-8, and a line break in a string."""
        check_structure(body)
        if not body.isascii():
            body = body.decode(errors="replace").encode()
        try:
            try:
                self.raw = _DECODER.decode(body)
            except msgspec.DecodeError:
                body = msgspec.json.encode(json.loads(body, strict=False))
                self.raw = _DECODER.decode(body)
        except (ValueError, RecursionError) as error:
            raise RefusalError(400, f"the body is not a JSON object: {error}") from None
        self._body: bytes | None = body

    def __contains__(self, name: str) -> bool:
        return name in self.raw

    def get(self, name: str, kind: Any = Any) -> Any:
        """None if it is missing. A value of another type is refused."""
        if (raw := self.raw.get(name)) is None:
            return None
        try:
            return msgspec.json.decode(raw, type=kind)
        except (ValueError, RecursionError) as error:
            shown = f" ({bytes(raw).decode()})" if len(raw) <= _LONGEST_SHOWN else ""
            cause = str(error).replace("`bool", "`boolean")
            raise invalid(name, f"{name}{shown} is invalid: {cause}") from None

    def pop(self, name: str, kind: Any = Any) -> Any:
        value = self.get(name, kind)
        self.drop(name)
        return value

    def drop(self, name: str) -> None:
        if self.raw.pop(name, None) is not None:
            self._body = None

    def set(self, name: str, value: object) -> None:
        self.raw[name], self._body = msgspec.Raw(msgspec.json.encode(value)), None

    def nvext(self, name: str) -> list[Any]:
        """One of the lists under `nvext`."""
        listed = (self.get("nvext", dict) or {}).get(name) or []
        if not isinstance(listed, list):
            raise invalid("nvext", f"nvext.{name} must be a list")
        return listed

    def extend_nvext(self, name: str, *items: str) -> None:
        self.set("nvext", (self.get("nvext", dict) or {}) | {name: [*self.nvext(name), *items]})

    def encode(self) -> bytes:
        """The client's own bytes, if nothing has changed."""
        return msgspec.json.encode(self.raw) if self._body is None else self._body
