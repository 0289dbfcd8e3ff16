"""Builds a request's logits processors, off the engine's thread."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton.contract import Failure
from baton.contract.background import DaemonPool
from baton.engines.builtin.core import SequenceGroup
from baton.engines.builtin.sampling.logits_processing import needs_output_ids
from baton.engines.logits_processors import ProcessorFactory, ProcessorInfo, build_processors

logger = logging.getLogger(__name__)


class ProcessorsBuilt(NamedTuple):
    group: SequenceGroup
    failure: Failure | None


class LogitsProcessorBuilder:
    def __init__(self, model: str, factories: Sequence[ProcessorFactory] = ()) -> None:
        self._model = model
        self._factories = factories
        self._factory_thread = DaemonPool("logits processor")

    def build(self, group: SequenceGroup, post: Callable[[ProcessorsBuilt], None]) -> None:
        def run() -> None:
            post(ProcessorsBuilt(group, self._build(group)))

        if self._factories and not group.request.probe:
            self._factory_thread.submit(run)
        else:
            run()

    def thread_progress(self) -> dict[str, int]:
        """A factory that hangs holds up every request but the health checks."""
        return self._factory_thread.thread_progress()

    def close(self) -> None:
        self._factory_thread.close()

    def _build(self, group: SequenceGroup) -> Failure | None:
        factories = () if group.request.probe else self._factories
        try:
            for sequence in group.sequences:
                info = ProcessorInfo(self._model, group.request.sampling, sequence.choice)
                sequence.processors = build_processors(factories, info)
        except BaseException as error:  # a user's factory can raise anything, even `SystemExit`
            logger.exception("Request %s could not be prepared", group.request.request_id)
            return Failure("internal", f"preparing the request failed: {error!r}")
        group.needs_output_ids = any(map(needs_output_ids, group.sequences))
        return None
