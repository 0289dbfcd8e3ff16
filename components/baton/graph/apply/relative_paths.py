"""A relative path that is not beside the graph begins in the folder where the graph was started."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from baton.errors import BatonError
from baton.graph.plan.launch_plan import LaunchPlan


def check_same_files(plan: LaunchPlan, folder: str) -> None:
    """Refuse a path that names something in the command's `folder`, and not that to a worker."""
    for path in _paths(plan):
        meant = Path(folder, path)
        # Path's own `exists` raises on a name that is too long.
        if os.path.exists(meant) and os.path.realpath(meant) != os.path.realpath(path):  # noqa: PTH110
            raise BatonError(
                f"the graph was started in another folder, where {path} is not {meant}; "
                "give the whole path"
            )


def _paths(plan: LaunchPlan) -> Iterator[str | Path]:
    for worker in plan.workers:
        settings = worker.settings
        yield from filter(None, (settings.model, settings.tokenizer))
        for field in dataclasses.fields(settings):
            value = getattr(settings, field.name)
            if isinstance(value, Path) and field.name != "dump_config_to":  # which a worker writes
                yield value
