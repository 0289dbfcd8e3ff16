"""Builds a request's grammar and logits processors, off the engine's thread."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from baton.contract import Failure
from baton.engines.builtin.job import Job
from baton.engines.builtin.sampling.grammar import GrammarCompiler, GuideError
from baton.engines.builtin.sampling.steering import reads_history
from baton.engines.logits_processors import ProcessorFactory, ProcessorInfo, build_processors

logger = logging.getLogger(__name__)

_COMPILER_THREADS = 4
# llguidance recurses along a guide's references, and the usual 8 MiB end in a segmentation fault.
_COMPILER_STACK_BYTES = 2**29


class Prepared(NamedTuple):
    job: Job
    failure: Failure | None


class Preparer:
    def __init__(
        self,
        model: str,
        compiler: GrammarCompiler | None,
        factories: Sequence[ProcessorFactory] = (),
    ) -> None:
        self._model = model
        self._compiler = compiler
        self._factories = factories
        self._guide_threads = ThreadPoolExecutor(_COMPILER_THREADS, "grammar")
        self._factory_thread = ThreadPoolExecutor(1, "processors")  # never behind a slow guide

    def prepare(self, job: Job, post: Callable[[Prepared], None]) -> None:
        def build() -> None:
            post(Prepared(job, self._build(job)))

        if job.request.sampling.guide is not None:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                self._guide_threads.submit(build)  # may start a thread
            finally:
                threading.stack_size(usual)
        elif self._factories and not job.request.probe:
            self._factory_thread.submit(build)
        else:
            build()

    def close(self) -> None:
        for threads in (self._guide_threads, self._factory_thread):
            threads.shutdown(wait=False, cancel_futures=True)

    def _build(self, job: Job) -> Failure | None:
        sampling = job.request.sampling
        try:
            if sampling.guide is not None and not job.ended:
                if self._compiler is None:
                    raise GuideError("this engine has no tokenizer, and so follows no guide")
                grammar = self._compiler.compile(sampling.guide)
                for sequence in job.sequences:
                    sequence.grammar = grammar.copy()
            for sequence in () if job.request.probe else job.sequences:
                info = ProcessorInfo(self._model, sampling, sequence.choice)
                sequence.processors = build_processors(self._factories, info)
        except GuideError as error:
            return Failure("invalid_request", str(error))
        except Exception as error:  # a user's factory can raise anything
            logger.exception("Request %s could not be prepared", job.request.request_id)
            return Failure("internal", f"preparing the request failed: {error!r}")
        job.reads_history = any(map(reads_history, job.sequences))
        return None
