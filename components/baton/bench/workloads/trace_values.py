"""A trace's times and counts in their many spellings. What could mean two things is refused."""

import contextlib
import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime

from baton.bench.workloads.workload import MAX_TOKENS
from baton.settings.schema.values import to_float, to_int

TIME_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "days": 86_400.0}

_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*")
_YEAR_LAST = re.compile(r"(\d\d?)[./-](\d\d?)[./-](\d{4}|\d\d)\b(.*)")
_TIME_OF_DAY = re.compile(r"\d:\d\d|T\d{4}")
_UNIX_SECONDS = (1e9, 4e9)  # the years 2001 to 2096
_NO_DATE = datetime.min

Cell = tuple[int, str]  # a line number, and the text


class CellError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line = line
        self.problem = problem


def read_counts(cells: Sequence[Cell]) -> list[int]:
    # If another cell is a plain 374, then 1.000 is a thousand. If all look like 374.000, the dot
    # may be a decimal point.
    has_plain = any(text.isdecimal() for _, text in cells)
    return [_count(line, text, has_plain) for line, text in cells]


def read_hash_ids(line: int, value: object) -> tuple[int, ...]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,;\[\]]+", value)
    if value is None:
        return ()
    with contextlib.suppress(ValueError):
        if isinstance(value, list):
            return tuple(item if type(item) is int else to_int(item) for item in value)
    raise CellError(line, "hash_ids must be a list of whole numbers")


def read_seconds(cells: Sequence[Cell], unit: str | None, usual_unit: str | None) -> list[float]:
    """Seconds from the earliest. `unit` is the user's, and `usual_unit` the format's."""
    are_numbers = [bool(_NUMBER.fullmatch(text)) for _, text in cells[:9]]
    # The majority decides between numbers and dates, so that an error names the cell that differs.
    if 2 * sum(are_numbers) <= len(are_numbers):
        return _date_offsets(cells)
    numbers = [_number(*cell) for cell in cells]
    first = min(numbers)
    unit = unit or _unix_unit(first) or usual_unit
    if unit is None:
        raise CellError(
            cells[0][0],
            f"the time {cells[0][1]} has no unit; give --time-unit ({', '.join(TIME_UNITS)})",
        )
    return [(number - first) * TIME_UNITS[unit] for number in numbers]


def _count(line: int, text: str, has_plain: bool) -> int:
    digits = text.replace(",", ".")
    if _GROUPED.fullmatch(text):
        if not has_plain and re.fullmatch(r"\d+\.000", digits):
            raise CellError(line, f"{text!r} could be read two ways; write it with digits only")
        digits = re.sub(r"\D", "", text)
    with contextlib.suppress(ValueError):
        if 0 <= (count := to_int(digits)) <= MAX_TOKENS:
            return count
    raise CellError(line, f"expected 0 to {MAX_TOKENS:,} tokens, got {text[:40]!r}")


def _number(line: int, text: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise CellError(line, f"the time {text!r} could be read two ways; leave out the comma")
    try:
        return to_float(text.replace(",", "."))
    except ValueError:
        raise CellError(line, f"expected a number as the time, got {text[:40]!r}") from None


def _unix_unit(number: float) -> str | None:
    low, high = _UNIX_SECONDS
    return next((u for u in ("s", "ms", "us", "ns") if low <= number * TIME_UNITS[u] < high), None)


def _date_offsets(cells: Sequence[Cell]) -> list[float]:
    """Whether the day or the month comes first matters only if it changes the offsets."""
    year_last = [cell for cell in cells if _YEAR_LAST.fullmatch(cell[1])]
    readings, errors = [], []
    for day_first in (False, True) if year_last else (False,):
        try:
            moments = [_moment(line, text, day_first) for line, text in cells]
        except CellError as error:
            errors.append(error)
            continue
        first = min(moments)
        readings.append([(moment - first).total_seconds() for moment in moments])
    if not readings:
        raise max(errors, key=lambda error: error.line)
    if readings[0] != readings[-1]:
        line, text = year_last[0]
        raise CellError(line, f"{text!r} could start with the day or the month; write YYYY-MM-DD")
    return readings[0]


def _moment(line: int, text: str, day_first: bool) -> datetime:
    spelled = text
    if match := _YEAR_LAST.fullmatch(text):
        month, day = (match[2], match[1]) if day_first else (match[1], match[2])
        year = match[3] if len(match[3]) == 4 else f"20{match[3]}"
        spelled = f"{year}-{month:0>2}-{day:0>2}{match[4]}"
    moment = _parse(spelled)
    # A spreadsheet may keep only the day, or only minutes and seconds.
    if moment is None or moment.year == _NO_DATE.year or not _TIME_OF_DAY.search(text):
        raise CellError(
            line, f"expected a date and a time, such as 2024-05-10 18:15:46.68, got {text[:40]!r}"
        )
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _parse(text: str) -> datetime | None:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)  # the usual case, and many times faster
    from dateutil import parser as date_parser  # not for `baton --help`

    # It warns of a zone name that it does not know, which shifts every row alike.
    with contextlib.suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
        moment = date_parser.parse(text, default=_NO_DATE)
        moment.utcoffset()  # raises for an offset of a day or more
        return moment
    return None
