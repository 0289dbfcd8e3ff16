"""Which of a graph's processes, and which of a frontend's series, belong to each model. Pure."""

import dataclasses
from collections.abc import Sequence

from baton.runtime.members import models_of
from baton.top.history import ProcessMetrics


def served_models(processes: Sequence[ProcessMetrics]) -> list[str]:
    return sorted(models_of(process.member for process in processes))


def workers_of(model: str, processes: Sequence[ProcessMetrics]) -> list[ProcessMetrics]:
    return [process for process in processes if process.member.model == model]


def share_of(model: str, frontend: ProcessMetrics) -> ProcessMetrics:
    return dataclasses.replace(
        frontend,
        now=frontend.now.of_model(model),
        recent=frontend.recent.of_model(model),
        window=frontend.window.of_model(model),
    )
