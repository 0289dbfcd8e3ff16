"""Answers jobs from a graph's frontend."""

import asyncio
import contextlib
import itertools
import json
import logging
import time
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from typing import Any

import msgspec

from baton.contract.background import Tasks
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.refusal import RefusalError
from baton.gateways.request_filter import unpinned
from baton.gateways.runpod.jobs import Call, read_job
from baton.gateways.runpod.replies import as_tokens, event_text, failure
from baton.gateways.runpod.settings import RunpodSettings
from baton.runtime.lifecycle import first_of

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_END = object()


class Handler:
    def __init__(
        self,
        url: str,
        model: str,
        settings: RunpodSettings,
        fatal_error: Callable[[], str | None],
        other_models: Collection[str] = (),
    ) -> None:
        """`model` is for jobs that name none. `fatal_error` says why the graph will never serve
        again, once that is so.
        """
        self._url = url
        self._model = model
        self._other_models = tuple(other_models)
        self._settings = settings
        self._fatal_error = fatal_error
        self._closing = Tasks(lambda error: logger.warning("A client did not close: %r", error))

    async def stream(self, job: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        wants_tokens = self._settings.plain_reply == "tokens"
        try:
            call = read_job(job.get("input"), self._model, plain_as_tokens=wants_tokens)
            async with FrontendClient([self._url]) as frontends:
                # The SDK leaves this generator open if it cancels a job between two yields.
                if task := asyncio.current_task():
                    task.add_done_callback(lambda _: self._closing.spawn(frontends.close()))
                async with contextlib.aclosing(
                    self._outputs_with_retries(frontends, call)
                ) as outputs:
                    async for output in outputs:
                        yield output
        except RefusalError as error:
            yield failure(error)

    async def whole(self, job: Mapping[str, Any]) -> object:
        """For the SDK's modes that would never run a generator."""
        outputs = [output async for output in self.stream(job)]
        failures = (item for item in outputs if isinstance(item, dict) and item.get("error"))
        return next(failures, outputs)

    async def _outputs_with_retries(
        self, frontends: FrontendClient, call: Call
    ) -> AsyncGenerator[Any, None]:
        """Jobs wait out a restart. Failing each at once would empty the platform's whole queue."""
        deadline = time.monotonic() + self._settings.wait_seconds
        named = (call.body or {}).get("model")
        model = named if named in self._other_models else self._model  # none waits for a wrong name
        for attempt in itertools.count():
            try:
                async with contextlib.aclosing(_outputs(frontends, call)) as outputs:
                    while (output := await self._next_unless_fatal(outputs)) is not _END:
                        deadline = 0  # a job that has sent output cannot be retried
                        yield output
                return
            except RefusalError as error:
                if error.status < 500 and error.status != 404:
                    raise
                # A first 404 may be for a model that has come back since.
                may_be_transient = error.status == 503 or (error.status == 404 and attempt == 0)
                if not may_be_transient and await _is_serving(frontends, model):
                    raise
                if not await self._serves_again(frontends, model, deadline):
                    if cause := self._fatal_error():
                        raise RefusalError(503, cause) from None
                    raise

    async def _next_unless_fatal(self, outputs: AsyncGenerator[Any, None]) -> Any:
        """The gateway would wait for a worker for longer than this process has left."""
        output = _END

        async def take() -> None:
            nonlocal output
            output = await anext(outputs, _END)

        async def fail() -> None:
            while not (cause := self._fatal_error()):
                await asyncio.sleep(_RETRY_SECONDS)
            raise RefusalError(503, cause)

        await first_of(take(), fail())
        return output

    async def _serves_again(self, frontends: FrontendClient, model: str, deadline: float) -> bool:
        while time.monotonic() < deadline and not self._fatal_error():
            await asyncio.sleep(_RETRY_SECONDS)
            if await _is_serving(frontends, model):
                return True
        return False


async def _is_serving(frontends: FrontendClient, model: str) -> bool:
    try:
        return model in await frontends.models()
    except RefusalError:
        return False


async def _outputs(frontends: FrontendClient, call: Call) -> AsyncGenerator[Any, None]:
    """Each yield costs the SDK a POST. Events that arrive during one go together in the next."""
    body = None if call.body is None else msgspec.Raw(unpinned(json.dumps(call.body).encode()))
    if not call.streams:
        reply = await frontends.call(call.path, body)
        yield as_tokens([reply]) if call.as_tokens else reply
    elif call.as_tokens:
        async with frontends.events(call.path, body) as parsed:
            async for chunks in parsed:
                yield as_tokens(chunks)
    else:
        async with frontends.raw_events(call.path, body) as batches:
            async for events in batches:
                yield event_text(events)
