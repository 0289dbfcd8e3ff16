import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.errors import BatonError
from baton.settings.schema.yaml_file import (
    MAX_BYTES,
    parse_yaml,
    place_of,
    read_yaml,
    spelling_of,
)

CLEAN = "name: café\ncache:\n  size: 8\n  reuse: true\n"
VALUE = {"name": "café", "cache": {"size": 8, "reuse": True}}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        ("\ufeff" + CLEAN).encode("utf-32-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \t\r\n").encode(),
        CLEAN.replace(" ", "\xa0").encode(),
        CLEAN.replace(": ", ":\t").encode(),
        f"# tuned\n---\n{CLEAN}  # done\n---\n".encode(),
        json.dumps(VALUE, indent="\t").encode(),
        json.dumps(VALUE, separators=(",", ":")).encode("utf-8-sig"),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    assert read_yaml(tmp_path / "f") == VALUE


@pytest.mark.parametrize("text", ["", "\n\n", "# nothing\n", "---\n", "null"])
def test_an_empty_file_is_an_empty_mapping(text):
    assert parse_yaml(text, "f") == {}


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("no", "no"),
        ("0755", "0755"),
        ("12:30", "12:30"),
        ("2026-01-02", "2026-01-02"),
        ("123e456", "123e456"),
        ("'8'", "8"),
        ("8_192", 8192),
        ("1e3", 1000.0),
        (".5", 0.5),
        ("True", True),
        ("~", None),
        ("!!int x", "x"),
        ("<<", "<<"),
        (r'"caf\udce9"', b"caf\xe9".decode(errors="surrogateescape")),
    ],
)
def test_scalars(written, value):
    read = parse_yaml(f"a: {written}", "f")["a"]
    assert (read, type(read)) == (value, type(value))


def test_merged_keys_keep_their_line_and_spelling_and_lose_to_own_keys():
    file = parse_yaml("a: &base\n  v: 1.10\n  n: 1\nb:\n  n: 2\n  <<: *base\n", "f")
    assert file["b"] == {"v": 1.1, "n": 2}
    assert (place_of(file["b"], "v", ""), place_of(file["b"], "n", "")) == ("f:2", "f:5")
    assert spelling_of(file["b"], "v") == "1.10"


@pytest.mark.parametrize("merges", ["<<: [*a, *b]", "<<: *a, <<: *b"])
def test_merged_keys_follow_own_keys_and_the_first_merge_wins(merges):
    file = parse_yaml(f"a: &a {{x: 1, y: 1}}\nb: &b {{y: 2, z: 2}}\nc: {{{merges}, w: 3}}", "f")
    assert list(file["c"].items()) == [("w", 3), ("x", 1), ("y", 1), ("z", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "f:3: duplicate key 'a', also on line 1"),
        ("a:\n  b: 1\n  'b': 2", "f:3: duplicate key 'b'"),
        ("a:\n\tb: 1", "f:2: not valid YAML: indent with spaces"),
        ("```yaml\na: 1\n```", "f:1: not valid YAML: remove the Markdown fence"),
        ('{\n // note\n "a": 1}', "f:2: not valid YAML: start a comment with '#'"),
        ('// note\n{\n "a": 1}', "f:1: not valid YAML: start a comment with '#'"),
        ("a: [1, 2\nb: 3", "f:2: not valid YAML: .* from line 1"),
        ("a: *missing", "f:1: not valid YAML: found undefined alias"),
        ("a: 1\n---\nb: 2", "f:3: a second document"),
        ("- a", "f:1: expected 'key: value'"),
        ("a: {{ size }}", "f:1: a key must be a plain name"),
        ("a: !!python/name:os.getcwd", "f:1: the tag .* is not supported"),
        ("a:\n  <<: 3", "f:2: '<<' needs a mapping"),
        ("a: 1\nb: \x00", "f:2: found a control character"),
        ("a: &a [*a]", "f:1: .* an alias contains itself"),
        (f"a: &a {'[' * 30}{']' * 30}\nb: {'[' * 30}*a{']' * 30}", "f:1: nested more than 50"),
        ("a: " + "[" * 2000, "f: nested more than 50"),
    ],
    ids=lambda text: text[:20],
)
def test_a_broken_file_is_refused_with_its_line(text, message):
    with pytest.raises(BatonError, match=message):
        parse_yaml(text, "f")


def test_aliases_cannot_expand_without_limit():
    lines = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(BatonError, match="expands to more than"):
        parse_yaml("\n".join(["k0: &k0 x", *lines]), "f")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read the file: No such file"),
        ("a: 1\nb: café".encode("latin-1"), "f:2: not valid Unicode"),
        (b"#" * (MAX_BYTES + 1), "larger than the limit"),
    ],
    ids=["missing", "latin-1", "huge"],
)
def test_an_unreadable_file_is_refused(tmp_path, data, message):
    if data:
        (tmp_path / "f").write_bytes(data)
    with pytest.raises(BatonError, match=message):
        read_yaml(tmp_path / "f")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("ab1 :-[]{}&*!|>'\"#\n\t,?<%\\\xa0", max_size=24))
def test_any_text_is_read_or_refused_with_the_files_name(text):
    try:
        assert isinstance(parse_yaml(text, "f"), dict)
    except BatonError as error:
        assert str(error).startswith("f:")


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_quoted_text_comes_back_unchanged(text):
    assert parse_yaml(yaml.safe_dump({"a": text}, default_style='"'), "f") == {"a": text}
