"""What a check found."""

from dataclasses import dataclass
from typing import Literal

from baton.errors import BatonError


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "note", "warning", "failed"]
    topic: str
    text: str
    fix: str | None = None


def ok(topic: str, text: str) -> Finding:
    return Finding("ok", topic, text)


def note(topic: str, text: str) -> Finding:
    """Neither good nor bad, or not checked."""
    return Finding("note", topic, text)


def warning(topic: str, text: str, fix: str) -> Finding:
    return Finding("warning", topic, text, fix)


def failure(topic: str, text: str, fix: str) -> Finding:
    return Finding("failed", topic, text, fix)


def failures(topic: str, error: BatonError, fix: str) -> list[Finding]:
    """An error has a line for each problem, most with a fix of their own after a semicolon."""
    parts = (line.partition("; ") for line in str(error).splitlines())
    return [failure(topic, problem, own_fix or fix) for problem, _, own_fix in parts]
