"""The flag reference of a settings class, as Markdown tables."""

from collections.abc import Iterable
from itertools import groupby

from baton.settings.engine_args.layers import TRTLLM_NAMES
from baton.settings.schema.setting import Refusal, Setting, settings_of
from baton.settings.worker import WorkerSettings


def settings_tables(settings: Iterable[Setting]) -> str:
    """One table for each group, under its heading."""
    return "\n".join(
        f"### {group}\n\n" + _table(("Flag", "Default", "Variables", "Meaning"), map(_row, members))
        for group, members in groupby(settings, key=lambda each: each.group)
    )


def refusals_table(refusals: Iterable[Refusal]) -> str:
    rows = (
        (_codes(each.flags), each.reason[0].upper() + each.reason[1:] + ".") for each in refusals
    )
    return _table(("Flags", "Reason"), rows)


def _row(each: Setting) -> tuple[str, ...]:
    usage = f"{each.flag}.KEY VALUE" if each.dotted else f"{each.flag} {each.placeholder}".strip()
    meaning = [each.help]
    if each.limits:
        meaning.append(f"Must be {each.limits}.")
    if each.repeatable:
        meaning.append("May be repeated.")
    if each.name in TRTLLM_NAMES and each in settings_of(WorkerSettings):
        meaning.append(f"Engine argument: `{TRTLLM_NAMES[each.name]}`.")
    meaning += [f"`{value}` is refused: {reason}." for value, reason in each.refused.items()]
    return _codes((usage, *each.aliases)), _default(each), _codes(each.env), " ".join(meaning)


def _default(each: Setting) -> str:
    if isinstance(each.default, bool):
        return "on" if each.default else "off"
    return "" if each.default in (None, "", ()) else f"`{each.default}`"


def _codes(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = (header, ("---",) * len(header), *rows)
    return "".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines
    )
