"""Runs an example as a page under docs/ has it.

run_example(example("guides/deploy.md", "Run on RunPod", "sh"), "sh", {SMOL: tiny_model})
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.processes import ROOT, environment

_PIECES = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each fenced block, as the heading above it, its language and its text."""
    heading = None
    for language, code, title in _PIECES.findall((ROOT / "docs" / page).read_text()):
        heading = title or heading
        if not title:
            yield heading, language, code


def example(page, heading, language, number=0):
    """A fenced block between that heading and the next."""
    found = [code for title, kind, code in blocks(page) if (title, kind) == (heading, language)]
    assert number < len(found), f"{page} has {len(found)} {language} blocks under {heading!r}"
    return found[number]


def replaced(code, replace):
    for old, new in replace.items():
        assert old in code, f"no {old!r} in:\n{code}"
        code = code.replace(old, str(new))
    return code


def run_example(code, language, replace=None, env=None):
    """What it prints. It must succeed."""
    program = [sys.executable] if language == "python" else ["bash", "-e", "-o", "pipefail"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        [*program, "-c", replaced(code, replace or {})],
        env=environment({"PATH": path} | (env or {})),
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
