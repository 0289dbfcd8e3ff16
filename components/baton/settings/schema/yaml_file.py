"""Reads YAML and JSON files as people save them, and remembers the line of every key."""

import codecs
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import yaml

from baton.errors import BatonError
from baton.settings.schema.spelling import suggestion

MAX_BYTES = 4 << 20
MAX_VALUES = 200_000  # counted after aliases are expanded
MAX_CHARACTERS = MAX_BYTES  # likewise
MAX_DEPTH = 50
MAX_KEY_LENGTH = 1024  # YAML's own limit for a key that is written in the usual way

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99})")
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9]{0,99}|(?=\.[0-9]))(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_LINE_START = re.compile(r"^([ \xa0]*)([\w.-]+:[ \t\xa0]+)?")
_SURROGATE_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")
# Those from U+DC80 to U+DCFF stand for bytes of a path or a variable that are not UTF-8.
_LONE_SURROGATE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")
_FOREIGN_LINES = {
    "\t": "indent with spaces, not with a tab",
    "```": "remove the Markdown fence",
    "//": "start a comment with '#', not with '//'",
}
_PLAIN_TAGS = ("str", "seq", "map", "int", "float", "bool", "null")


class Section(dict[Any, Any]):
    """A mapping from a file. `place` is where it starts, as `file:line`."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place
        self.places: dict[Any, str] = {}
        self.spellings: dict[Any, str] = {}  # scalars as written: `1.10`, not 1.1

    def only(self, keys: Collection[Any]) -> "Section":
        """A copy with fewer keys, which knows the places and spellings of all."""
        part = Section(self.place)
        part.update({key: value for key, value in self.items() if key in keys})
        part.places, part.spellings = self.places, self.spellings
        return part


def read_yaml(path: Path) -> Section:
    """The mapping that a YAML or JSON file holds. An empty file is an empty mapping."""
    return parse_yaml(read_text(path), str(path))


def read_text(path: Path) -> str:
    """A file's text, from UTF-8 or from any Unicode encoding with a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BatonError(f"{path}: cannot read the file: {error.strerror}") from None
    except ValueError as error:  # a NUL, or a character that the locale lacks
        raise BatonError(f"{str(path)!r} cannot name a file here: {error}") from None
    if len(data) > MAX_BYTES:
        raise BatonError(f"{path}: the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BatonError(f"{path}:{line}: not valid Unicode text; save the file as UTF-8") from None


def parse_yaml(text: str, source: str) -> Section:
    """Like `read_yaml`, for text that came from `source`."""
    builder = _Builder(source)
    documents = [
        (node, value)
        for node in _compose(text, source)
        if (value := builder.build(node)) is not None
    ]
    if not documents:
        return Section(f"{source}:1")
    if len(documents) > 1:
        place = builder.place(documents[1][0])
        raise BatonError(f"{place}: a second document starts here; keep one, and remove the '---'")
    node, value = documents[0]
    if not isinstance(value, Section):
        raise BatonError(f"{builder.place(node)}: expected 'key: value' lines at the top level")
    return value


def place_of(mapping: Mapping[Any, Any], key: object, fallback: str) -> str:
    """`file:line` of a key, or `fallback` for a mapping that came from no file."""
    return mapping.places.get(key, mapping.place) if isinstance(mapping, Section) else fallback


def spelling_of(mapping: Mapping[Any, Any], key: object) -> str:
    """A scalar as text, exactly as its file has it."""
    written = mapping.spellings.get(key) if isinstance(mapping, Section) else None
    return str(mapping[key]) if written is None else written


def check_keys(mapping: Mapping[Any, Any], valid: Collection[str], fallback: str = "") -> None:
    """Refuse the first key that is not valid, naming its line and the nearest valid key."""
    for key in mapping:
        if key not in valid:
            place = place_of(mapping, key, fallback)
            raise BatonError(f"{place}: unknown key {key!r}{suggestion(key, valid)}")


def read_scalar(text: str) -> bool | int | float | str | None:
    """An unquoted scalar. `no`, `0755`, `12:30` and dates stay text, unlike in YAML 1.1."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else text


def whole_characters(text: str) -> str:
    """Join the two escapes in which JSON writes an emoji. Raises ValueError for half of one."""
    text = _SURROGATE_PAIR.sub(
        lambda pair: pair[0].encode("utf-16", "surrogatepass").decode("utf-16"), text
    )
    if half := _LONE_SURROGATE.search(text):
        raise ValueError(f"\\u{ord(half[0]):x} is only half of a character; write the whole one")
    return text


class _Composer(yaml.BaseLoader):
    """Adds up the expanded size as it reads, so that it stops as soon as a limit is passed."""

    def __init__(self, text: str, source: str) -> None:
        super().__init__(text)
        self._source = source
        self._values = self._characters = self._depth = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def documents(self) -> list[yaml.Node]:
        nodes: list[Any] = []
        try:
            while self.check_node():
                nodes.append(self.get_node())
        except (ValueError, OverflowError):  # PyYAML passes these on from `chr` and `int`
            self._refuse(self.line, "not valid YAML: an escape or a number is out of range")
        return nodes

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line, values, characters = event.start_mark.line, self._values, self._characters
        if self._depth > MAX_DEPTH:
            raise RecursionError
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1
            self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            self._sizes[node] = self._values - values, self._characters - characters
        elif node in self._sizes:
            self._values += self._sizes[node][0]
            self._characters += self._sizes[node][1]
        else:
            self._refuse(line, "this nests without end: an alias contains itself")
        if self._values > MAX_VALUES:
            self._refuse(line, f"the file expands to more than {MAX_VALUES:,} values")
        if self._characters > MAX_CHARACTERS:
            self._refuse(line, f"the file expands to more than {MAX_CHARACTERS >> 20} MiB of text")
        return node

    def _refuse(self, line: int, problem: str) -> NoReturn:
        raise BatonError(f"{self._source}:{line + 1}: {problem}") from None


def _compose(text: str, source: str) -> list[yaml.Node]:
    """Parse to nodes. Errors never quote the file, since a line may hold a secret."""
    try:
        text = _tidy(text)
        return _Composer(text, source).documents()
    except yaml.MarkedYAMLError as error:
        raise BatonError(_syntax_message(error, text, source)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BatonError(
            f"{source}:{line}: found a control character; save the file as UTF-8 text"
        ) from None
    except RecursionError:
        raise BatonError(f"{source}: nested more than {MAX_DEPTH} levels deep") from None


def _tidy(text: str) -> str:
    """Mend white space that looks right in an editor, but stops the parser."""
    try:
        json.loads(text)
    except ValueError:
        lines = (line.rstrip(" \t\r") for line in text.split("\n"))
        return "\n".join(_LINE_START.sub(_plain_spaces, line) for line in lines)
    return text.replace("\t", " ")  # JSON has no raw tab inside a string


def _plain_spaces(match: re.Match[str]) -> str:
    indent, key = match[1], match[2] or ""
    return indent.replace("\xa0", " ") + key.replace("\xa0", " ").replace("\t", " ")


def _syntax_message(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    for number, content in enumerate(text.split("\n")[:line], 1):
        for start, advice in _FOREIGN_LINES.items():
            if content.lstrip(" ").startswith(start):
                return f"{source}:{number}: not valid YAML: {advice}"
    message = f"{source}:{line}: not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    return message


class _Builder:
    """Turns nodes into values. Each use of an anchor gets a copy of its own."""

    def __init__(self, source: str) -> None:
        self._source = source

    def place(self, node: yaml.Node) -> str:
        return f"{self._source}:{node.start_mark.line + 1}"

    def build(self, node: yaml.Node, depth: int = 0) -> Any:
        self._check(node, depth)
        if isinstance(node, yaml.MappingNode):
            return self._section(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        try:
            node.value = whole_characters(node.value)
        except ValueError as error:
            raise BatonError(f"{self.place(node)}: {error}") from None
        return node.value if node.style else read_scalar(node.value)

    def _check(self, node: yaml.Node, depth: int) -> None:
        if depth > MAX_DEPTH:  # through aliases
            problem = f"nested more than {MAX_DEPTH} levels deep"
        elif node.tag.removeprefix("tag:yaml.org,2002:") not in _PLAIN_TAGS:
            problem = f"the tag {node.tag!r} is not supported; write a plain value"
        else:
            return
        raise BatonError(f"{self.place(node)}: {problem}")

    def _section(self, node: yaml.MappingNode, depth: int) -> Section:
        section = Section(self.place(node))
        merged: list[Any] = []
        for key_node, value_node in node.value:
            place = self.place(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise BatonError(f"{place}: a key must be a plain name; quote values with braces")
            if len(key_node.value) > MAX_KEY_LENGTH:
                raise BatonError(f"{place}: a key has more than {MAX_KEY_LENGTH:,} characters")
            key, value = self.build(key_node, depth), self.build(value_node, depth + 1)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                continue
            if key in section:
                first = section.places[key].rpartition(":")[2]
                raise BatonError(f"{place}: duplicate key {key!r}, also on line {first}; keep one")
            section[key], section.places[key] = value, place
            if isinstance(value_node, yaml.ScalarNode):
                section.spellings[key] = value_node.value
        for base in merged:
            _inherit(section, base)
        return section


def _inherit(section: Section, base: object) -> None:
    if not isinstance(base, Section):
        raise BatonError(f"{section.place}: '<<' needs a mapping, or a list of mappings")
    for key, value in base.items():
        if key not in section:
            section[key], section.places[key] = value, base.places[key]
            if key in base.spellings:
                section.spellings[key] = base.spellings[key]
