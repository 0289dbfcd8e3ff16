"""The strict wire format: msgpack `[version, message]`, behind a 4-byte length in a stream."""

import base64
import struct
from collections.abc import Iterator

import msgspec

from baton.contract.messages import PROTOCOL_VERSION, Message, Ticket

MAX_FRAME_BYTES = 64 * 2**20

_LENGTH = struct.Struct("!I")
_encoder = msgspec.msgpack.Encoder()
_envelope_decoder = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_message_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class CodecError(Exception):
    """A message cannot be written or read under this protocol version."""


def encode(message: Message) -> bytes:
    try:
        payload = _encoder.encode((PROTOCOL_VERSION, message))
    except (TypeError, OverflowError, UnicodeError) as error:
        raise CodecError(f"cannot encode {type(message).__name__}: {error}") from None
    _check_size(len(payload))
    return payload


def decode(payload: bytes) -> Message:
    _check_size(len(payload))
    try:
        # The version is read first: another version's fields would give a misleading error.
        version, body = _envelope_decoder.decode(payload)
        if version != PROTOCOL_VERSION:
            raise CodecError(
                f"protocol version is {PROTOCOL_VERSION} here and {version} in the message; "
                "run the same Baton release on both sides"
            )
        return _message_decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CodecError(f"malformed message: {error}") from None


def encode_framed(message: Message) -> bytes:
    payload = encode(message)
    return _LENGTH.pack(len(payload)) + payload


class StreamDecoder:
    """Turns a byte stream, cut anywhere, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        return self._complete_messages()

    def _complete_messages(self) -> Iterator[Message]:
        while len(self._buffer) >= _LENGTH.size:
            (size,) = _LENGTH.unpack_from(self._buffer)
            _check_size(size)
            end = _LENGTH.size + size
            if len(self._buffer) < end:
                return
            payload = bytes(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]
            yield decode(payload)


def ticket_to_text(ticket: Ticket) -> str:
    """A ticket as a plain string, for carriers that take only JSON."""
    return base64.b64encode(encode(ticket)).decode()


def ticket_from_text(text: str) -> Ticket:
    try:
        payload = base64.b64decode(text, validate=True)
    except ValueError as error:
        raise CodecError(f"malformed ticket: {error}") from None
    message = decode(payload)
    if not isinstance(message, Ticket):
        raise CodecError(f"expected a Ticket, got {type(message).__name__}")
    return message


def _check_size(size: int) -> None:
    if size > MAX_FRAME_BYTES:
        raise CodecError(f"a frame of {size:,} bytes is over the limit of {MAX_FRAME_BYTES:,}")
