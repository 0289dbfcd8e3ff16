"""The flag reference of a settings class, as Markdown tables."""

from collections.abc import Iterable
from itertools import groupby

from baton.settings.engine_args.merge import TRTLLM_NAMES
from baton.settings.schema.setting import Setting, UnsupportedFlags, settings_of
from baton.settings.schema.values import FALSE_WORDS, TRUE_WORDS
from baton.settings.worker import WorkerSettings
from tests.docs.markdown import codes, table


def settings_tables(settings: Iterable[Setting]) -> str:
    """One table for each group, under its heading."""
    return "\n".join(
        f"### {group}\n\n{settings_table(members)}"
        for group, members in groupby(settings, key=lambda setting: setting.group)
    )


def settings_table(settings: Iterable[Setting]) -> str:
    return table(("Flag", "Default", "Variables", "Meaning"), map(_row, settings))


def unsupported_table(unsupported_flags: Iterable[UnsupportedFlags]) -> str:
    rows = (
        (
            codes(unsupported.flags),
            unsupported.reason[0].upper() + unsupported.reason[1:] + ".",
            codes(_passing(unsupported)),
        )
        for unsupported in unsupported_flags
    )
    return table(("Flags", "Reason", "Values that pass"), rows)


def _passing(unsupported: UnsupportedFlags) -> list[str]:
    """One spelling of true or of false stands for all."""
    is_switch = {"true", "false"} & set(unsupported.harmless)
    spellings = TRUE_WORDS[1:] + FALSE_WORDS[1:] if is_switch else ()
    return [value for value in unsupported.harmless if value not in spellings]


def _row(setting: Setting) -> tuple[str, ...]:
    usage = (
        f"{setting.flag}.KEY VALUE"
        if setting.dotted
        else f"{setting.flag} {setting.placeholder}".strip()
    )
    meaning = [setting.help]
    if setting.limits:
        meaning.append(f"Must be {setting.limits}.")
    if setting.repeatable:
        meaning.append("May be repeated.")
    if setting.name in TRTLLM_NAMES and setting in settings_of(WorkerSettings):
        meaning.append(f"Engine argument: `{TRTLLM_NAMES[setting.name]}`.")
    meaning += [f"`{theirs}` means `{ours}`." for theirs, ours in setting.synonyms.items()]
    meaning += [f"`{value}` is refused: {reason}." for value, reason in setting.refused.items()]
    return (
        codes((usage, *setting.flags[1:])),
        _default(setting),
        codes(setting.env),
        " ".join(meaning),
    )


def _default(setting: Setting) -> str:
    if isinstance(setting.default, bool):
        return "on" if setting.default else "off"
    if isinstance(setting.default, tuple):
        return codes(setting.default)
    return "" if setting.default in (None, "") else f"`{setting.default}`"
