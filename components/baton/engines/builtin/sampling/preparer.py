"""Builds a request's logits processors, off the engine's thread."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from baton.contract import Failure
from baton.engines.builtin.job import Job
from baton.engines.builtin.sampling.guide_process import GuideProcesses
from baton.engines.builtin.sampling.steering import reads_history
from baton.engines.logits_processors import ProcessorFactory, ProcessorInfo, build_processors

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    job: Job
    failure: Failure | None


class Preparer:
    def __init__(
        self,
        model: str,
        compiler: GuideProcesses | None,
        factories: Sequence[ProcessorFactory] = (),
    ) -> None:
        self.compiler = compiler
        self._model = model
        self._factories = factories
        self._factory_thread = ThreadPoolExecutor(1, "processors")
        self._submitted = 0
        self._built = 0

    def prepare(self, job: Job, post: Callable[[Prepared], None]) -> None:
        def build() -> None:
            failure = self._build(job)
            self._built += 1
            post(Prepared(job, failure))

        if self._factories and not job.request.probe:
            self._submitted += 1
            self._factory_thread.submit(build)
        else:
            post(Prepared(job, self._build(job)))

    def thread_progress(self) -> dict[str, int]:
        """A factory that hangs holds up every request but the health checks."""
        built = self._built
        return {"logits processor": built} if built < self._submitted else {}

    def close(self) -> None:
        self._factory_thread.shutdown(wait=False, cancel_futures=True)

    def _build(self, job: Job) -> Failure | None:
        sampling = job.request.sampling
        if sampling.guide is not None and self.compiler is None:
            return Failure("invalid_request", "this engine has no tokenizer to follow a guide with")
        try:
            for sequence in () if job.request.probe else job.sequences:
                info = ProcessorInfo(self._model, sampling, sequence.choice)
                sequence.processors = build_processors(self._factories, info)
        except BaseException as error:  # a user's factory can raise anything, even `SystemExit`
            logger.exception("Request %s could not be prepared", job.request.request_id)
            return Failure("internal", f"preparing the request failed: {error!r}")
        job.reads_history = any(map(reads_history, job.sequences))
        return None
