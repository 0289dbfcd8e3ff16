"""KServe's tensors on the wire: in JSON, or as bytes that follow a JSON header. Pure."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

import msgspec

from baton.gateways.bodies import parse_json
from baton.gateways.refusal import RefusalError

HEADER_LENGTH = "Inference-Header-Content-Length"

_FORMATS = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
_JSON_TYPES = {"BY": (str,), "BO": (bool,), "IN": (int,), "UI": (int,), "FP": (int, float)}
_LENGTH = struct.Struct("<I")

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_FEW = msgspec.Meta(max_length=32)


class _InputParameters(msgspec.Struct):
    binary_data_size: _Size | None = None
    shared_memory_region: Any = None


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[list[_Size], _FEW]
    data: list[Any] | None = None
    parameters: _InputParameters = msgspec.field(default_factory=_InputParameters)


class OutputParameters(msgspec.Struct):
    binary_data: bool | None = None
    shared_memory_region: Any = None
    classification: Any = None


class Output(msgspec.Struct):
    name: str
    parameters: OutputParameters = msgspec.field(default_factory=OutputParameters)


class _Parameters(msgspec.Struct):
    binary_data_output: bool = False


class Header(msgspec.Struct):
    inputs: Annotated[list[_Input], _FEW]
    id: str | None = None
    outputs: Annotated[list[Output], _FEW] = []
    parameters: _Parameters = msgspec.field(default_factory=_Parameters)


@dataclass(frozen=True)
class Tensor:
    datatype: str
    shape: list[int]
    values: list[Any]  # row-major; BYTES elements are text


def parse_request(
    body: bytes, header_length: str | None, max_elements: int
) -> tuple[Header, dict[str, Tensor]]:
    """The header and the inputs by name. Whatever is malformed raises a 400."""
    offset = _header_size(header_length, len(body))
    header = parse_json(body[:offset], Header, "the inference header")
    tensors: dict[str, Tensor] = {}
    for tensor in header.inputs:
        size = tensor.parameters.binary_data_size
        try:
            if tensor.name in tensors:
                raise ValueError("is given twice")
            if size is not None and size > len(body) - offset:
                raise ValueError(f"has a binary_data_size of {size}, past the end of the body")
            blob = None if size is None else body[offset : offset + size]
            tensors[tensor.name] = Tensor(
                tensor.datatype, tensor.shape, _values(tensor, blob, max_elements)
            )
        except ValueError as error:
            raise RefusalError(400, f"input {tensor.name[:100]!r} {error}") from None
        offset += size or 0
    if offset < len(body):
        raise RefusalError(400, f"{len(body) - offset} bytes follow the last binary tensor")
    return header, tensors


def pack_strings(texts: Sequence[str]) -> bytes:
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, texts))


def _header_size(text: str | None, body_size: int) -> int:
    if text is None:
        return body_size
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) > body_size:
        raise RefusalError(
            400,
            f"{HEADER_LENGTH} is {text[:40]!a}, but must count up to the {body_size} bytes sent",
        )
    return int(text)


def _values(tensor: _Input, blob: bytes | None, max_elements: int) -> list[Any]:
    if tensor.datatype != "BYTES" and tensor.datatype not in _FORMATS:
        raise ValueError(f"has the unknown datatype {tensor.datatype[:40]!r}")
    if tensor.parameters.shared_memory_region is not None:
        raise ValueError("is in shared memory, which is not supported")
    if (count := math.prod(tensor.shape)) > max_elements:
        raise ValueError(f"has {count} elements; the limit is {max_elements}")
    if tensor.data is not None and blob is None:
        return _from_json(tensor.data, tensor.datatype, count)
    if tensor.data is not None or blob is None:
        raise ValueError("needs exactly one of data and parameters.binary_data_size")
    if tensor.datatype == "BYTES":
        return _unpack_strings(blob, count)
    layout = struct.Struct(f"<{count}{_FORMATS[tensor.datatype]}")
    if len(blob) != layout.size:
        raise ValueError(f"has {len(blob)} bytes, but its shape and datatype need {layout.size}")
    return list(layout.unpack(blob))


def _from_json(data: list[Any], datatype: str, count: int) -> list[Any]:
    while 0 < len(data) <= count and all(isinstance(row, list) for row in data):
        data = list(chain.from_iterable(data))
    if len(data) != count:
        raise ValueError(f"has {len(data)} values, but its shape needs {count}")
    if any(type(value) not in _JSON_TYPES[datatype[:2]] for value in data):
        raise ValueError(f"has a value that is not {datatype}")
    try:
        if datatype != "BYTES":
            struct.pack(f"<{count}{_FORMATS[datatype]}", *data)
    except (struct.error, OverflowError):
        raise ValueError(f"has a value beyond the range of {datatype}") from None
    return data


def _unpack_strings(blob: bytes, count: int) -> list[str]:
    texts, end = [], 0
    for index in range(count):
        start = end + _LENGTH.size
        end = start + int.from_bytes(blob[end:start], "little")
        if end > len(blob):
            raise ValueError(f"ends inside element {index} of {count}")
        try:
            texts.append(blob[start:end].decode())
        except UnicodeDecodeError:
            raise ValueError(f"has an element, number {index}, that is not UTF-8") from None
    if end < len(blob):
        raise ValueError(f"has {len(blob) - end} bytes after its {count} elements")
    return texts
