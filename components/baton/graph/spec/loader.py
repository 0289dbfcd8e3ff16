"""Finds and reads a graph file. Every error names its file and line."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from baton.errors import BatonError
from baton.graph.spec.graph import Graph
from baton.graph.spec.problems import Problems, TooManyProblems
from baton.settings.schema.yaml_file import read_text

MAX_PROBLEMS = 100  # each one costs a search for the nearest name


def shipped_graphs() -> dict[str, Path]:
    """A wheel has them in baton/graph/shipped, and a checkout in graphs/."""
    here = Path(__file__).resolve().parents[1]
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[2] / "graphs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_graph(name: str) -> Path:
    path, shipped = Path(name), shipped_graphs()
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path's raises on a long name)
        return path
    if name not in shipped:
        raise BatonError(
            f"{name!r} is neither a file nor one of the shipped graphs ({', '.join(shipped)})"
        )
    return shipped[name]


def read_graph(
    path: Path, environ: Mapping[str, str] | None = None, sets: Sequence[str] = ()
) -> Graph:
    """`environ` fills in `${NAME}`, and `sets` are the values of `--set`."""
    return parse_graph(read_text(path), path, environ, sets)


def parse_graph(
    text: str, path: Path, environ: Mapping[str, str] | None = None, sets: Sequence[str] = ()
) -> Graph:
    """Like `read_graph`. `path` need not exist: it names the text, and its folder holds files."""
    # Imported here, so that `baton --help` does not wait for pydantic.
    from baton.graph.spec.parser import parse

    problems = Problems(limit=MAX_PROBLEMS)
    try:
        return parse(text, path, os.environ if environ is None else environ, sets, problems)
    except TooManyProblems:
        last = f"{path}: stopped after {MAX_PROBLEMS} mistakes"
        raise BatonError("\n".join(dict.fromkeys([*problems, last]))) from None
