"""Every command and its arguments, from the parsers that the commands themselves build."""

import argparse
import sys
from collections.abc import Callable, Iterator
from unittest import mock

from baton.cli import main as cli
from baton.graph.serve.settings import ServeSettings
from baton.planner.map import command as map_command
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings
from tests.docs.flag_tables import settings_table
from tests.docs.markdown import codes, sections, sentence, table


class _Built(BaseException):
    """Carries a finished parser out of the `main` that was about to use it."""


def commands() -> str:
    parsers = [*_below(_parser_of(cli.main)), _parser_of(map_command.main)]
    texts = {f"`{parser.prog}`": _command(parser) for parser in parsers}
    # It has a worker's parser, and is in `baton`'s own only for the help.
    own = [each for each in settings_of(ServeSettings) if each not in settings_of(WorkerSettings)]
    texts["`baton serve`"] += (
        "It takes `MODEL`, the [worker's flags](flags.md#worker), and these.\n\n"
        + settings_table(own)
    )
    return sections(texts)


def _parser_of(main: Callable[[], object]) -> argparse.ArgumentParser:
    def stop(parser, *_):
        raise _Built(parser)

    with (
        mock.patch.object(sys, "argv", ["baton"]),
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
    ):
        try:
            main()
        except _Built as built:
            return built.args[0]
    raise AssertionError(f"{main.__module__} parsed no arguments")


def _below(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command
                yield from _below(command)


def _command(parser: argparse.ArgumentParser) -> str:
    text = sentence(parser.description) + "\n\n"
    positional, options, *named = parser._action_groups
    groups = [("", positional._group_actions + options._group_actions)]
    groups += [(f"**{sentence(group.title)}**\n\n", group._group_actions) for group in named]
    for title, actions in groups:
        if rows := [_row(action) for action in actions if _is_argument(action)]:
            text += title + table(("Argument", "Meaning"), rows) + "\n"
    return text


def _is_argument(action: argparse.Action) -> bool:
    is_special = isinstance(action, argparse._HelpAction | argparse._SubParsersAction)
    return not is_special and action.help != argparse.SUPPRESS


def _row(action: argparse.Action) -> tuple[str, str]:
    *short, name = action.option_strings or [""]
    meaning = sentence((action.help or "") % vars(action))
    if action.option_strings and action.required and "Required" not in meaning:
        meaning += " Required."
    return codes([*short, f"{name} {_values(action)}".strip()]), meaning.strip()


def _values(action: argparse.Action) -> str:
    if isinstance(action.metavar, tuple):
        return " ".join(action.metavar)
    value = action.metavar or "|".join(map(str, action.choices or [action.dest.upper()]))
    if isinstance(action.nargs, int):
        return " ".join([value] * action.nargs)
    return {None: "{}", "?": "[{}]", "*": "[{} ...]", "+": "{} ..."}[action.nargs].format(value)
