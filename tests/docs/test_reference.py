"""The generated part of the reference says what the code does."""

import argparse
import re

import pytest

from baton.cli import main as cli
from baton.cli import ps
from baton.settings.engine_args.legacy_names import RENAMED, RETIRED, SWITCHES, TENSORRT_ONLY
from tests.docs.generate import MARKER, PAGES, REFERENCE, page
from tests.support.public import listed


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_equals_the_code(name):
    assert (REFERENCE / name).read_text() == page(name), "run `python -m tests.docs.generate`"


def test_no_other_page_claims_to_be_generated():
    marked = {path.name for path in REFERENCE.glob("*.md") if MARKER in path.read_text()}
    assert marked == set(PAGES)


def test_every_older_name_of_an_engine_file_is_listed():
    text = (REFERENCE / "engine-files.md").read_text()
    names = [*RENAMED, *SWITCHES, *RETIRED, *TENSORRT_ONLY]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_command_has_a_section():
    found = re.findall(r"^## `baton ([\w-]+)`$", page("commands.md"), re.MULTILINE)
    assert found == list(cli._COMMANDS)


def test_a_new_argument_appears_by_itself(monkeypatch):
    def add_arguments(parser):
        parser.add_argument("-w", "--wide", metavar="N", default=3, help="by default %(default)s")
        parser.add_argument("--hidden", help=argparse.SUPPRESS)

    monkeypatch.setattr(ps, "add_arguments", add_arguments)
    text = page("commands.md")
    assert "| `-w`, `--wide N` | By default 3. |" in text
    assert "--hidden" not in text


def test_every_released_metric_is_listed_with_its_type():
    text = page("metrics.md")
    released = [line.split()[:2] for line in listed("metrics.txt")]
    assert [name for name, kind in released if f"| `{name}` | {kind} |" not in text] == []
