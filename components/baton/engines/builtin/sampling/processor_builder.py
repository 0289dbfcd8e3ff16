"""Builds a request's logits processors, off the engine's thread."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton.contract import Failure
from baton.contract.background import DaemonPool
from baton.engines.builtin.core.sequence import Job
from baton.engines.builtin.sampling.logits_processing import reads_history
from baton.engines.logits_processors import ProcessorFactory, ProcessorInfo, build_processors

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    job: Job
    failure: Failure | None


class Preparer:
    def __init__(self, model: str, factories: Sequence[ProcessorFactory] = ()) -> None:
        self._model = model
        self._factories = factories
        self._factory_thread = DaemonPool("logits processor")

    def prepare(self, job: Job, post: Callable[[Prepared], None]) -> None:
        def build() -> None:
            post(Prepared(job, self._build(job)))

        if self._factories and not job.request.probe:
            self._factory_thread.submit(build)
        else:
            build()

    def thread_progress(self) -> dict[str, int]:
        """A factory that hangs holds up every request but the health checks."""
        return self._factory_thread.thread_progress()

    def close(self) -> None:
        self._factory_thread.close()

    def _build(self, job: Job) -> Failure | None:
        sampling = job.request.sampling
        try:
            for sequence in () if job.request.probe else job.sequences:
                info = ProcessorInfo(self._model, sampling, sequence.choice)
                sequence.processors = build_processors(self._factories, info)
        except BaseException as error:  # a user's factory can raise anything, even `SystemExit`
            logger.exception("Request %s could not be prepared", job.request.request_id)
            return Failure("internal", f"preparing the request failed: {error!r}")
        job.reads_history = any(map(reads_history, job.sequences))
        return None
