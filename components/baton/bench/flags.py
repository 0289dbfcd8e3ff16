"""Types for the benchmarks' flags, and the flags that they share. Quick to import."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from baton.bench.shapes import SHAPES
from baton.bench.workloads.synthetic import LengthRange
from baton.bench.workloads.workload import MAX_REQUESTS, MAX_TOKENS
from baton.settings.schema.values import to_float, to_int, to_milliseconds, to_object
from baton.settings.worker_values import to_device

Value = TypeVar("Value")


def add_shared_flags(parser: argparse.ArgumentParser, *, needs_model: bool) -> None:
    source = parser.add_mutually_exclusive_group(required=needs_model)
    source.add_argument("--model", help="a Hugging Face name or a folder")
    source.add_argument("--shape", choices=SHAPES, help="a model's shape, with random weights")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16", "float16"))
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8"))
    parser.add_argument("--numerics", choices=("auto", "exact", "fast"))
    parser.add_argument("--device", type=_flag_type(to_device), help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--peer", choices=["transformers"], help="also time its `generate`")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there too")


def _flag_type(read: Callable[[str], Value]) -> Callable[[str], Value]:
    """argparse would replace the reason of a ValueError with a vague one."""

    def checked(text: str) -> Value:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def whole(low: int, high: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not low <= (number := to_int(text)) <= high:
            raise ValueError(f"expected {low} to {high:,}, got {text}")
        return number

    return _flag_type(read)


count = whole(1, MAX_REQUESTS)
tokens = whole(1, MAX_TOKENS)
json_object = _flag_type(to_object)
milliseconds = _flag_type(to_milliseconds)


@_flag_type
def positive(text: str) -> float:
    if not 1e-9 <= (number := to_float(text)) <= 1e9:
        raise ValueError(f"expected a number above 0 and up to a billion, got {text}")
    return number


@_flag_type
def lengths(text: str) -> LengthRange:
    if not (match := re.fullmatch(r"(\d+)(?:(?:-|:|\.\.)(\d+))?", text)):
        raise ValueError(f"expected a length such as 128, or a range such as 16-200, got {text!r}")
    return LengthRange(*sorted((tokens(match[1]), tokens(match[2] or match[1]))))


@_flag_type
def api_url(text: str) -> str:
    """A server's address in any usual form, as one that ends in /v1."""
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if "@" in parts.netloc or parts.query:
        raise ValueError("a URL cannot hold a password or a query; a key goes in BATON_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"expected a URL such as http://localhost:8000, got {text!r}")
    parts.hostname.encode("idna")  # raises for a name that could not be looked up
    path = re.sub(r"(/v1)?((/chat)?/completions|/models)?/*$", "", parts.path)
    return f"{parts.scheme}://{parts.netloc}{path}/v1"
