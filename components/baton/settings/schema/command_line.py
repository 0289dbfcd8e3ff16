"""Splits a command line into flags and their text, and prints `--help`."""

import argparse
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from baton.errors import BatonError
from baton.settings.schema.setting import (
    Setting,
    setting_for,
    settings_of,
    unsupported_flags_of,
    unsupported_for,
)
from baton.settings.schema.suggestions import suggestion
from baton.version import version_text

_SHORT_FLAGS = {"-tp": "--tp", "-pp": "--pp", "-dp": "--dp", "-q": "--quantization"}  # vLLM's


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BatonError(message.removeprefix("argument "))


class _Record(argparse.Action):
    """Keeps each flag in order and as it was spelt, so that an error can name it."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        if self.nargs == "*":
            values = " ".join(values) if values else "true"
        # Before Python 3.13, argparse turns the value `--` into an empty list.
        namespace.given.append((option_string, "--" if values == [] else values))


def split(cls: type, argv: Sequence[str], prog: str | None = None) -> list[tuple[str, str]]:
    """Each (flag, text) in `argv`. Exits after `--help` or `--version`."""
    given: list[tuple[str, str]] = []
    words = list(_fold_dotted(cls, argv))
    if any(setting.borrowed for setting in settings_of(cls)):
        words = [_respelt(cls, word) for word in words]
    _, unknown = _parser(cls, prog).parse_known_args(words, argparse.Namespace(given=given))
    # A class may name a setting whose value can stand alone, with no flag before it.
    if (name := getattr(cls, "positional", None)) and unknown and not unknown[0].startswith("-"):
        flags = next(setting.flags for setting in settings_of(cls) if setting.name == name)
        if not any(flag in flags for flag, _ in given):
            given.append((flags[0], unknown.pop(0)))
    for flag, text in given:
        if unsupported := unsupported_for(cls, flag):
            unsupported.check(text, flag)
        elif unsupported := unsupported_for(cls, flag.replace("--no-", "--", 1)):
            unsupported.check("false", flag)
    if unknown and unknown[0].startswith("-"):
        flag = unknown[0].partition("=")[0]
        valid = [flag for setting in settings_of(cls) for flag in setting.flags + setting.negations]
        longer = [known for known in valid if known.startswith(flag)]  # it may be an abbreviation
        near = suggestion(flag, longer) or suggestion(flag, valid, cutoff=0.75)
        raise BatonError(f"unknown flag {flag}{near or '; see --help'}")
    if unknown:
        raise BatonError(f"unexpected argument {unknown[0]!r}; each value follows its own flag")
    return given


def _respelt(cls: type, word: str) -> str:
    """vLLM also takes its flags with underscores, and a few with one dash."""
    written, equals, value = word.partition("=")
    flag = _SHORT_FLAGS.get(written, written.replace("_", "-"))
    is_known = "." not in flag and (setting_for(cls, flag) or unsupported_for(cls, flag))
    return flag + equals + value if is_known else word


def _fold_dotted(cls: type, argv: Sequence[str]) -> Iterator[str]:
    """Rewrite `--name.key VALUE` as `--name=key=VALUE`, which argparse can take."""
    dotted = tuple(f"{setting.flag}." for setting in settings_of(cls) if setting.dotted)
    words = iter(argv)
    for word in words:
        if word.startswith(dotted) and "=" not in word:
            value = next(words, "--")
            if value.startswith("--"):
                raise BatonError(f"{word}: expected one argument")
            word = f"{word}={value}"
        yield word.replace(".", "=", 1) if word.startswith(dotted) else word


@functools.cache  # it keeps no state, and building it takes longer than parsing
def _parser(cls: type, prog: str | None) -> _Parser:
    positional = getattr(cls, "positional", "")
    parser = _Parser(
        prog=prog,
        usage=" ".join(filter(None, ("%(prog)s", positional.upper(), "[FLAGS]"))),
        description=cls.__doc__,
        epilog="Every switch also has a --no- form.",
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    parser.add_argument("--version", action="version", version=version_text())
    groups: dict[str, Any] = {}
    own = inspect.get_annotations(cls)  # these come before the inherited ones
    for setting in sorted(settings_of(cls), key=lambda setting: setting.name not in own):
        if setting.group not in groups:
            groups[setting.group] = parser.add_argument_group(setting.group)
        groups[setting.group].add_argument(
            *setting.flags,
            action=_Record,
            nargs=None if setting.const is None else "?",
            const=setting.const,
            metavar="KEY=VALUE" if setting.dotted else setting.placeholder or "BOOL",
            help=_help(setting).replace("%", "%%"),
        )
        for negation in setting.negations:
            _add_hidden(parser, negation)
    for unsupported in unsupported_flags_of(cls):
        for flag in unsupported.flags:
            _add_hidden(parser, flag)
            _add_hidden(parser, f"--no-{flag[2:]}")
    return parser


def _add_hidden(parser: _Parser, flag: str) -> None:
    parser.add_argument(flag, action=_Record, nargs="*", help=argparse.SUPPRESS)


def _help(setting: Setting) -> str:
    notes = [f"default: {setting.default}"] if setting.default not in (None, "", ()) else []
    notes += [f"env: {', '.join(setting.env)}"] if setting.env else []
    return setting.help.replace("`", "") + (f" ({'; '.join(notes)})" if notes else "")
