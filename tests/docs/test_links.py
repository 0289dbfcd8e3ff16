"""Every link of the manual leads somewhere, and so does every mention of a page outside it."""

import collections
import functools
import re

import pytest

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = ("components", "configs", "graphs", "launch", "tests", ".ci")
SUFFIXES = ("", ".py", ".sh", ".yaml", ".yml", ".json", ".txt")
FROZEN = ROOT / "tests/public/files"  # copies of a release's files, as its users have them


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@functools.cache
def anchors(page):
    """As GitHub makes them of headings."""
    seen, found = collections.Counter(), set()
    for title in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [link for link in found if not link.startswith("https://")]


def resolves(link, source, folder):
    path, _, anchor = link.partition("#")
    target = (folder / path).resolve() if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_of_a_page_resolve(page):
    assert [link for link in links(page) if not resolves(link, page, page.parent)] == []


def test_the_files_and_test_modules_that_the_manual_names_exist():
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"(?<![\w/.-])(?:tests|launch|graphs|configs)/[\w./-]*\w", text)
    paths += [
        f"{name.replace('.', '/')}.py" for name in re.findall(r"python -m (tests[\w.]*\w)", text)
    ]
    written_by_baton_up = {"configs/prometheus/targets.json"}
    assert paths
    assert {path for path in paths if not (ROOT / path).exists()} <= written_by_baton_up


def test_the_pages_that_other_files_name_exist():
    mentions = [
        (path, link)
        for folder in SOURCES
        for path in (ROOT / folder).rglob("*")
        if path.suffix in SUFFIXES and path.is_file() and not path.is_relative_to(FROZEN)
        for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    ]
    assert mentions
    assert [(path, link) for path, link in mentions if not resolves(link, path, ROOT)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert [page for page in PAGES[1:] if page not in linked] == []
