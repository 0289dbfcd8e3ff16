"""docs/tutorial.md, followed from top to bottom.

Each `sh` block runs in a shell of its own, in one folder. The `text` block after it is what it must
print, line by line and in order, where `...` stands for any text and other lines may come between.
"""

import contextlib
import itertools
import re
import shlex

import pytest

from baton.runtime.addresses import free_port
from tests.support.doc_examples import blocks, run_example
from tests.support.graphs import READY
from tests.support.processes import Running, wait_until_gone
from tests.support.programs import program

# The tests' own set-up has done this, and tests/cli/test_setup_script.py tries the script.
INSTALL = "launch/setup.sh\nsource .venv/bin/activate\n"


def steps(port):
    """Each command, with what the page shows of its output."""
    found = [
        (language, code.replace("8000", str(port))) for _, language, code in blocks("tutorial.md")
    ]
    for (language, code), (next_language, shown) in itertools.pairwise([*found, (None, "")]):
        if language == "sh" and code != INSTALL:
            assert next_language == "text", f"the page does not show the output of:\n{code}"
            yield code, shown


def check(printed, shown):
    lines = (" ".join(line.split()) for line in printed.splitlines())
    for wanted in shown.splitlines():
        pattern = ".*".join(map(re.escape, " ".join(wanted.split()).split("...")))
        assert any(re.fullmatch(pattern, line) for line in lines), f"no {wanted!r} in:\n{printed}"


@pytest.mark.quick
@pytest.mark.parametrize("shown", ["a 2", "a", "b ...\na ...", "a ...\na ..."])
def test_other_output_than_the_page_shows_fails(shown):
    check("a  1\nx\nb 2\n", "a ...\nb 2")
    with pytest.raises(AssertionError):
        check("a  1\nx\nb 2\n", shown)


def test_the_tutorial(tmp_path, monkeypatch):
    program("curl", "curl")
    monkeypatch.chdir(tmp_path)
    # With this TMPDIR, a command that names no state directory finds only this graph.
    env = {"TMPDIR": tmp_path, "BATON_DEVICE": "cpu", "no_proxy": "127.0.0.1"}
    graph = None
    with contextlib.ExitStack() as stack:
        for code, shown in steps(free_port()):
            if code.startswith("baton up "):  # it keeps the first terminal
                graph = stack.enter_context(Running(*shlex.split(code), env=env))
                graph.wait_for_output(READY, seconds=240)
                family = graph.family()
                check(graph.output, shown)
            else:
                check(run_example(code, "sh", env=env), shown)
        assert graph.wait() == 0
        wait_until_gone(family)
        # Only a stream that was open at the kill holds `baton down` back until the worker returns.
        assert "as decode" in graph.output.partition("decode-0 was killed by signal 9")[2]
