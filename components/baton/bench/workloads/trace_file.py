"""Reads Mooncake's JSONL and Azure's CSV, also after an editor or a spreadsheet has saved them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.bench.workloads.trace_values import (
    TIME_UNITS,
    CellError,
    read_counts,
    read_hash_ids,
    read_seconds,
)
from baton.bench.workloads.workload import MAX_REQUESTS
from baton.errors import BatonError

# Column names, in lower case and with letters only.
_COLUMNS = {
    "timestamp": "time",
    "contexttokens": "input",
    "inputlength": "input",
    "generatedtokens": "output",
    "outputlength": "output",
    "hashids": "hashes",
}
_REQUIRED = {
    "time": "timestamp",
    "input": "ContextTokens or input_length",
    "output": "GeneratedTokens or output_length",
}
MAX_BYTES = 2 << 30
MAX_YEARS = 100  # far beyond, a simulated step no longer moves the clock
_MAX_CELL_LENGTH = 1000
_HEADER_LINES = 50
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]\ufeff\x1a]|(?:#|//|```).*)*+")

_Record = tuple[int, dict[str, Any]]  # a line number, and the values by column


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    seconds: float  # from the earliest row
    input_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...]


def read_trace(path: Path, limit: int | None = None, time_unit: str | None = None) -> list[Row]:
    """The first `limit` rows, in order of time. The content tells the format, not the name."""
    text = _read_text(path)
    is_json = text.startswith("{", _skip(text, 0))
    source = _json_records(text) if is_json else _csv_records(text)
    try:
        records = list(itertools.islice(source, limit or MAX_REQUESTS + 1))
        if not records:
            raise BatonError(f"{path} holds no requests")
        if len(records) > MAX_REQUESTS:
            raise BatonError(f"{path} has over {MAX_REQUESTS:,} rows; take fewer with --requests")
        return _rows(records, time_unit, "ms" if is_json else None)
    except CellError as error:
        raise BatonError(f"{path}:{error.line}: {error.problem}") from None


def _rows(records: list[_Record], unit: str | None, usual_unit: str | None) -> list[Row]:
    def column(name: str) -> list[tuple[int, str]]:
        for line, values in records:
            if values.get(name) in (None, ""):
                raise CellError(line, f"this row has no {_REQUIRED[name]}")
            if isinstance(values[name], dict | list) or len(str(values[name])) > _MAX_CELL_LENGTH:
                problem = f"one value of up to {_MAX_CELL_LENGTH:,} characters"
                raise CellError(line, f"expected {problem} as {_REQUIRED[name]}")
        return [(line, str(values[name]).strip()) for line, values in records]

    times = read_seconds(column("time"), unit, usual_unit)
    counts = read_counts(column("input") + column("output"))
    rows = [
        Row(line, seconds, inputs, outputs, read_hash_ids(line, values.get("hashes")))
        for (line, values), seconds, inputs, outputs in zip(
            records, times, counts[: len(records)], counts[len(records) :], strict=True
        )
    ]
    rows.sort(key=lambda row: row.seconds)
    if rows[-1].seconds > MAX_YEARS * 365 * TIME_UNITS["days"]:
        raise CellError(rows[-1].line, f"this time is over {MAX_YEARS} years after the earliest")
    return rows


def _read_text(path: Path) -> str:
    data = bytearray()
    try:
        with path.open("rb") as file:  # in pieces, since a pipe or a device has no size
            while len(data) <= MAX_BYTES and (piece := file.read(1 << 20)):
                data += piece
    except OSError as error:
        raise BatonError(f"cannot read the trace {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise BatonError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB; keep its first rows")
    # Every value that counts is ASCII, so the rest may be in any code page.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise BatonError(f"{path} is not text; unpack it, or save it as CSV or JSONL in UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _column(name: str) -> str | None:
    return _COLUMNS.get(re.sub("[^a-z]", "", name.lower()))


def _skip(text: str, position: int) -> int:
    match = _BETWEEN_OBJECTS.match(text, position)
    return match.end() if match else position


def _json_records(text: str) -> Iterator[_Record]:
    """Objects one after another, on a line each or not, in a list or not."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (start := _skip(text, end)) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise CellError(line, f"not valid JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(value, dict):
            raise CellError(line, "expected a JSON object for each request")
        yield line, {name: cell for key, cell in value.items() if (name := _column(key))}


def _csv_records(text: str) -> Iterator[_Record]:
    if not text.strip():
        return
    lines = io.StringIO(text)
    header_line, delimiter, header = _find_header(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            line, cells = header_line + reader.line_num, [cell.strip() for cell in raw]
            if not "".join(cells).strip("\x1a") or cells[0].startswith(("#", "```")):
                continue
            if list(map(_column, cells)) == header:  # files that were joined
                continue
            if any(cells[len(header) :]):
                raise CellError(line, f"{len(cells)} values, but the header has {len(header)}")
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise CellError(header_line + reader.line_num, f"not valid CSV: {error}") from None


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str | None]]:
    """Its line, its delimiter and its columns. A title may stand above it."""
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), start=1):
        for delimiter in ",;\t|":
            names = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
            header = list(map(_column, names))
            if not _REQUIRED.keys() <= set(header):
                continue
            for name, spelled in _REQUIRED.items():
                if header.count(name) > 1:
                    raise CellError(number, f"more than one column is {spelled}; keep one")
            return number, delimiter, header
    raise CellError(
        1,
        "expected JSON objects with timestamp, input_length and output_length, "
        "or a CSV header with TIMESTAMP, ContextTokens and GeneratedTokens",
    )
