"""`baton.serve`."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from baton.api.json_values import to_json_value
from baton.graph.supervisor.running_graph import running_graph
from baton.runtime.blocking_portal import BlockingPortal


@contextlib.contextmanager
def serve(
    graph: str | os.PathLike[str] | Mapping[str, Any],
    *,
    model: str | os.PathLike[str] | None = None,
    port: int | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    log: Callable[[str], None] | None = None,
) -> Iterator[str]:
    """Run a graph for the length of a `with` block, and yield its frontend's URL.

    `graph` is a shipped graph's name, a file, or what such a file would hold. The port is any free
    one unless `port` is given. `log` gets each line that `baton up` prints.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(graph, Mapping):
            path = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-")), "graph.yaml"
            )
            path.write_text(yaml.safe_dump(to_json_value(graph, "the graph"), sort_keys=False))
            graph = path
        starting = running_graph(
            os.fspath(graph),
            model=None if model is None else os.fspath(model),
            port=port,
            state_dir=None if state_dir is None else Path(state_dir),
            env={name: str(value) for name, value in (env or {}).items()},
            log=log or (lambda _: None),
        )
        yield stack.enter_context(BlockingPortal(starting, "graph")).resource.url
