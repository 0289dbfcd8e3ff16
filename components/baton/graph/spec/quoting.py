"""Splits one text into a command's arguments, with quotes as in a shell and nothing expanded."""

import re

# Any other backslash is plain, as in the login `DOMAIN\me`.
_QUOTED = re.compile(r"""\\(?P<escaped>[\s"'])|'(?P<single>[^']*)'|"(?P<double>(?:\\"|[^"])*+)\"""")
# An apostrophe that follows a letter and is never closed is plain too, as in `/home/o'neil`.
_WORD = re.compile(rf"""(?:{_QUOTED.pattern}|[^\s"']|(?<=\w)')++|(?P<unclosed>["'])""")


def split_arguments(text: str) -> list[str]:
    """Raises ValueError, which does not quote the text, since that may hold a secret."""
    arguments = []
    for word in _WORD.finditer(text):
        if quote := word["unclosed"]:
            raise ValueError(
                f"the quote {quote} at character {word.end()} is not closed; close it, or write "
                "the arguments as a list"
            )
        arguments.append(_QUOTED.sub(_unquoted, word[0]))
    return arguments


def _unquoted(match: re.Match[str]) -> str:
    return match["escaped"] or match["single"] or (match["double"] or "").replace('\\"', '"')
