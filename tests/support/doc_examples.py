"""Runs an example as a page under docs/ has it.

run_example(example("python.md", "Generate", "python"), "python", {SMOL: tiny_model})
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.processes import ROOT, environment

_PIECES = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", re.MULTILINE | re.DOTALL)


def example(page, heading, language, number=0):
    """A fenced block between that heading and the next."""
    current, blocks = None, []
    for kind, code, title in _PIECES.findall((ROOT / "docs" / page).read_text()):
        current = title or current
        if current == heading and kind == language:
            blocks.append(code)
    assert number < len(blocks), f"{page} has {len(blocks)} {language} blocks under {heading!r}"
    return blocks[number]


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
