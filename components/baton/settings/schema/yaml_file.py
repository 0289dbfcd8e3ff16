"""Reads YAML and JSON files as people save them, and remembers the line of every key."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import yaml

from baton.errors import BatonError

MAX_BYTES = 4 << 20
MAX_VALUES = 200_000  # counted after aliases are expanded
MAX_CHARACTERS = MAX_BYTES  # likewise
MAX_DEPTH = 50
MAX_KEY_LENGTH = 1024  # YAML's own limit for a key that is written in the usual way

_TAG = "tag:yaml.org,2002:"
# The types of unquoted scalars. `no`, `0755`, `12:30` and dates stay text, unlike in YAML 1.1.
_SCALAR_PATTERNS = {
    "null": r"(?ai:null|~|)",
    "bool": r"(?ai:true|false)",
    "int": r"[-+]?(0|[1-9](_?[0-9]){0,99})",
    "float": r"[-+]?(0|[1-9][0-9]{0,99}|(?=\.[0-9]))(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?",
}
_PLAIN_TAGS = ("str", "seq", "map", *_SCALAR_PATTERNS)
_LINE_START = re.compile(r"^([ \xa0]*)([\w.-]+:[ \t\xa0]+)?")
_SURROGATE_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")
# Those from U+DC80 to U+DCFF stand for bytes of a path or a variable that are not UTF-8.
_LONE_SURROGATE = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")
_FOREIGN_LINES = {
    "\t": "indent with spaces, not with a tab",
    "```": "remove the Markdown fence",
    "//": "start a comment with '#', not with '//'",
}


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
    """A file's text, from UTF-8, UTF-16 or UTF-32."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BatonError(f"{path}: cannot read the file: {error.strerror}") from None
    except ValueError as error:  # a NUL, or a character that the locale lacks
        raise BatonError(f"{str(path)!r} cannot name a file here: {error}") from None
    if len(data) > MAX_BYTES:
        raise BatonError(f"{path}: the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BatonError(f"{path}:{line}: not valid Unicode text; save the file as UTF-8") from None


def parse_yaml(text: str, source: str) -> Section:
    """Like `read_yaml`, for text that came from `source`."""
    documents = _documents(text, source)
    if not documents:
        return Section(f"{source}:1")
    if len(documents) > 1:
        place = documents[1][0]
        raise BatonError(f"{place}: a second document starts here; keep one, and remove the '---'")
    place, value = documents[0]
    if not isinstance(value, Section):
        raise BatonError(f"{place}: expected 'key: value' lines at the top level")
    return value


def place_of(mapping: Mapping[Any, Any], key: object, fallback: str) -> str:
    """`file:line` of a key, or `fallback` for a mapping that came from no file."""
    return mapping.places.get(key, mapping.place) if isinstance(mapping, Section) else fallback


def spelling_of(mapping: Mapping[Any, Any], key: object) -> str:
    """A scalar as text, exactly as its file has it."""
    written = mapping.spellings.get(key) if isinstance(mapping, Section) else None
    return str(mapping[key]) if written is None else written


def read_scalar(text: str) -> Any:
    """The value that `text` has in a file, without quotes."""
    loader = _Loader("", "")
    return loader.construct_object(loader.retag(yaml.ScalarNode("", text)))


def whole_characters(text: str) -> str:
    """Join the two escapes in which JSON writes an emoji. Raises ValueError for half of one."""
    text = _SURROGATE_PAIR.sub(
        lambda pair: pair[0].encode("utf-16", "surrogatepass").decode("utf-16"), text
    )
    if half := _LONE_SURROGATE.search(text):
        raise ValueError(f"\\u{ord(half[0]):x} is only half of a character; write the whole one")
    return text


class _Loader(yaml.SafeLoader):
    """Builds a `Section` of each mapping, and stops as soon as the file passes a limit."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(rf"{form}\Z")) for tag, form in _SCALAR_PATTERNS.items()]
    }

    def __init__(self, text: str, source: str) -> None:
        super().__init__(text)
        self._source = source
        self._values = self._characters = self._depth = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def documents(self) -> list[tuple[str, Any]]:
        """The place and the value of each document that is not empty."""
        nodes: list[Any] = []
        try:
            while self.check_node():
                nodes.append(self.get_node())
        except (ValueError, OverflowError):  # PyYAML passes these on from `chr` and `int`
            self._refuse(self.get_mark(), "not valid YAML: an escape or a number is out of range")
        nodes = [node for node in nodes if node.tag != _TAG + "null"]
        return [(self._place(node.start_mark), self.construct_object(node)) for node in nodes]

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        mark, values, characters = event.start_mark, self._values, self._characters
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
            self._check(node)
        elif node in self._sizes:
            self._values += self._sizes[node][0]
            self._characters += self._sizes[node][1]
        else:
            self._refuse(mark, "this nests without end: an alias contains itself")
        if self._values > MAX_VALUES:
            self._refuse(mark, f"the file expands to more than {MAX_VALUES:,} values")
        if self._characters > MAX_CHARACTERS:
            self._refuse(mark, f"the file expands to more than {MAX_CHARACTERS >> 20} MiB of text")
        return node

    def retag(self, node: Any) -> Any:
        """Give a node the type that its form has, whatever tag was written before it."""
        is_plain = isinstance(node, yaml.ScalarNode) and not node.style
        node.tag = self.resolve(type(node), node.value, (is_plain, False))  # type: ignore[no-untyped-call, unused-ignore]
        return node

    def construct_object(self, node: yaml.Node, deep: bool = True) -> Any:
        if len(self.recursive_objects) > MAX_DEPTH:  # aliases can nest deeper than the text does
            self._refuse(node.start_mark, f"nested more than {MAX_DEPTH} levels deep")
        self.constructed_objects.clear()  # so that each use of an anchor gets a copy of its own
        return super().construct_object(node, deep=True)

    def construct_section(self, node: yaml.Node) -> Section:
        section = Section(self._place(node.start_mark))
        for key_node, value_node in node.value:
            if (key := self.construct_object(key_node)) not in section:  # the first one wins
                section[key] = self.construct_object(value_node)
                section.places[key] = self._place(key_node.start_mark)
                if isinstance(value_node, yaml.ScalarNode):
                    section.spellings[key] = value_node.value
        return section

    def _check(self, node: yaml.Node) -> None:
        if node.tag.removeprefix(_TAG) not in _PLAIN_TAGS:
            problem = f"the tag {node.tag!r} is not supported; write a plain value"
            self._refuse(node.start_mark, problem)
        self.retag(node)
        if isinstance(node, yaml.MappingNode):
            self._check_keys(node)
            self._merge(node)
        elif isinstance(node, yaml.ScalarNode):
            try:
                node.value = whole_characters(node.value)
            except ValueError as error:
                self._refuse(node.start_mark, str(error))

    def _check_keys(self, mapping: yaml.MappingNode) -> None:
        lines: dict[Any, int] = {}
        for node, _ in mapping.value:
            mark = node.start_mark
            if not isinstance(node, yaml.ScalarNode):
                self._refuse(mark, "a key must be a plain name; quote values with braces")
            if len(node.value) > MAX_KEY_LENGTH:
                self._refuse(mark, f"a key has more than {MAX_KEY_LENGTH:,} characters")
            if (key := self.construct_object(node)) in lines and key != "<<":
                self._refuse(mark, f"duplicate key {key!r}, also on line {lines[key]}; keep one")
            lines[key] = mark.line + 1

    def _merge(self, mapping: yaml.MappingNode) -> None:
        """Put the pairs that each `<<` names after the mapping's own.

        PyYAML's `flatten_mapping` would drop a second `<<`, and reorder a graph's nodes and groups.
        """
        merged = [value for key, value in mapping.value if key.value == "<<"]
        mapping.value = [(key, value) for key, value in mapping.value if key.value != "<<"]
        for value in merged:
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(base, yaml.MappingNode):
                    self._refuse(mapping.start_mark, "'<<' needs a mapping, or a list of mappings")
                mapping.value += base.value

    def _place(self, mark: Any) -> str:
        return f"{self._source}:{mark.line + 1}"

    def _refuse(self, mark: Any, problem: str) -> NoReturn:
        raise BatonError(f"{self._place(mark)}: {problem}") from None


_Loader.add_constructor(_TAG + "map", _Loader.construct_section)


def _documents(text: str, source: str) -> list[tuple[str, Any]]:
    """Errors never quote the file, since a line may hold a secret."""
    try:
        text = _normalize_spaces(text)
        return _Loader(text, source).documents()
    except yaml.MarkedYAMLError as error:
        raise BatonError(_syntax_message(error, text, source)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BatonError(
            f"{source}:{line}: found a control character; save the file as UTF-8 text"
        ) from None
    except RecursionError:
        raise BatonError(f"{source}: nested more than {MAX_DEPTH} levels deep") from None


def _normalize_spaces(text: str) -> str:
    """Replace tabs and no-break spaces that look right in an editor, but stop the parser."""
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
