"""How a request of each phase is served."""

import logging
from functools import partial
from typing import Any

from msgspec.structs import replace

from baton.cause_log import CauseLog
from baton.concurrency import gather_or_cancel
from baton.contract import (
    ChoiceFinish,
    EngineInfo,
    FirstToken,
    Logprobs,
    Request,
    Ticket,
    TransferReport,
)
from baton.engines.trtllm.cache_salts import single_use_salt
from baton.engines.trtllm.capabilities import Capabilities
from baton.engines.trtllm.frame_writer import FrameWriter
from baton.engines.trtllm.handoff import Handoff, context_params, generation_params, pack
from baton.engines.trtllm.image_requests import ImageRequests
from baton.engines.trtllm.kv_puller import KvPuller
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.native_metrics import NativeMetrics
from baton.engines.trtllm.pending_handoffs import PendingHandoffs
from baton.engines.trtllm.runs import RequestFailed, Run, RunLauncher
from baton.engines.trtllm.sampling import to_logprobs, to_prompt_logprobs

logger = logging.getLogger(__name__)


class PhaseRunner:
    def __init__(
        self,
        library: Library,
        info: EngineInfo,
        capabilities: Capabilities,
        launcher: RunLauncher,
        puller: KvPuller,
        pending: PendingHandoffs,
        metrics: NativeMetrics,
        images: ImageRequests | None,
    ) -> None:
        self._library = library
        self._info = info
        self._capabilities = capabilities
        self._launcher = launcher
        self._puller = puller
        self._pending = pending
        self._metrics = metrics
        self._images = images
        self._causes = CauseLog(logger, "Computing prompts on the decode worker: %s")

    async def serve(self, request: Request, writer: FrameWriter) -> Ticket | None:
        """Add the request's tokens to `writer`, or return its ticket. Raises `RequestFailed`."""
        if request.images and self._images is not None:
            request = await self._images.expand(request)
            writer.expand(request)
        if problem := self._capabilities.refusal(request):
            raise RequestFailed("invalid_request", problem)
        if request.phase == "prefill":
            return await self._prefill(request, writer)
        if request.ticket is not None:
            await self._decode(request, request.ticket, writer)
        elif request.sampling.n == 1:
            await self._compute(request, writer)
        else:
            # The engine's own `n` refuses greedy sampling, and shares one logits processor.
            choices = range(request.sampling.n)
            await gather_or_cancel(self._compute(request, writer, choice) for choice in choices)
        return None

    async def _compute(
        self,
        request: Request,
        writer: FrameWriter,
        choice: int = 0,
        output_ids: tuple[int, ...] = (),
    ) -> None:
        limit = self._capabilities.output_limit(request) - len(output_ids)
        request = _uncached_if_scored(request)
        run = await self._begin(request, limit, output_ids, choice=choice)
        try:
            if (scores := _prompt_logprobs(request, run)) is not None:
                writer.prompt_logprobs[choice] = scores
            if choice == 0:
                cached = writer.count_computed_prompt(run.handle.cached_tokens)
                if not output_ids:  # otherwise the ticket's count has been sent already
                    writer.cached_tokens = cached
            await self._stream_outputs(request, writer, run, choice)
        finally:
            run.abort()

    async def _begin(
        self, request: Request, limit: int, output_ids: tuple[int, ...] = (), **keywords: Any
    ) -> Run:
        launch = partial(self._launcher.launch, request, limit, output_ids=output_ids, **keywords)
        if request.images and self._images is not None:
            return await self._images.begin(request, launch, output_ids)
        return await launch().begin()

    async def _prefill(self, request: Request, writer: FrameWriter) -> Ticket | None:
        splits = not (request.probe or self._capabilities.reason_not_to_split(request.sampling))
        params = context_params(self._library) if splits else None
        request = _uncached_if_scored(request)
        run = await self._begin(request, 1, handoff_params=params)
        run.abort()
        output = run.output
        writer.cached_tokens = writer.count_computed_prompt(run.handle.cached_tokens)
        # The engine holds blocks unless it says `stop`, whatever the token is.
        holds_blocks = splits and output.finish_reason != "stop"
        if holds_blocks:
            self._pending.add()
        scores = _prompt_logprobs(request, run)
        if not holds_blocks and output.token_ids[0] in request.stopping.stop_token_ids:
            if scores is not None:
                writer.prompt_logprobs[0] = scores
            await self._stream_outputs(request, writer, run)
            return None
        self._record_metrics(request, writer, run)
        logprobs = _logprobs(request, run, 0)
        first = FirstToken(output.token_ids[0], logprobs[0] if logprobs else None)
        state = b""
        if holds_blocks:
            state = pack(
                self._library, output.disaggregated_params, request, self._puller.engine_name
            )
        layout, length = self._info.layout, len(request.prompt)
        return Ticket(
            layout,
            length,
            writer.cached_tokens,
            (first,),
            engine_state=state,
            prompt_logprobs=scores,
        )

    async def _decode(self, request: Request, ticket: Ticket, writer: FrameWriter) -> None:
        limit = self._capabilities.output_limit(request)
        handoff = self._puller.claim(request, ticket)
        if isinstance(handoff, str):
            self._causes.note(handoff)
            await self._recompute(request, writer, handoff)
            return
        if request.sampling.prompt_logprobs is not None and ticket.prompt_logprobs is not None:
            writer.prompt_logprobs[0] = ticket.prompt_logprobs
            # This engine has no logits of the prompt, and would die if it were asked for them.
            request = replace(request, sampling=replace(request.sampling, prompt_logprobs=None))
        first = ticket.first_tokens[0]
        writer.cached_tokens = ticket.cached_tokens
        finish = _finish_reason(request, first.token_id, "length" if limit == 1 else None)
        if finish is not None:
            _add_first_token(request, writer, first, finish)
            self._puller.discard(handoff)
        else:
            await self._pull_and_decode(request, writer, handoff, first)

    async def _pull_and_decode(
        self, request: Request, writer: FrameWriter, handoff: Handoff, first: FirstToken
    ) -> None:
        # A guide cannot resume in mid-answer, so its first token waits for the transfer's outcome.
        output_ids = (first.token_id,) if request.sampling.guide is None else ()
        if output_ids:
            _add_first_token(request, writer, first, None)
        writer.set_state("transferring")
        if problem := await self._puller.check_prefill_alive(handoff):
            self._causes.note(problem)
            await self._recompute(request, writer, problem, output_ids)
            return
        wanted = None if request.sampling.logprobs is None else first
        run = self._launcher.launch(
            replace(request, cache_salt=handoff.cache_salt),
            self._capabilities.output_limit(request),
            handoff_params=generation_params(self._library, handoff, wanted),
        )
        try:
            await self._puller.pull(run)
        except RequestFailed as error:
            logger.warning("The KV transfer of request %s failed: %s", request.request_id, error)
            await self._recompute(request, writer, str(error), output_ids)
            return
        try:
            writer.end_transfer(run.transfer_report(self._info.layout.engine))
            await self._stream_outputs(request, writer, run, sent=len(output_ids))
        finally:
            run.abort()

    async def _recompute(
        self, request: Request, writer: FrameWriter, cause: str, output_ids: tuple[int, ...] = ()
    ) -> None:
        if problem := self._capabilities.prefill_problem(len(request.prompt) + len(output_ids)):
            by_design = self._capabilities.reason_not_to_split(request.sampling) == cause
            raise RequestFailed(
                "invalid_request" if by_design else "internal",
                f"the decode worker has to compute the prompt ({cause}) and cannot: {problem}",
            )
        writer.end_transfer(TransferReport("recomputed"))
        writer.set_state("waiting")
        await self._compute(request, writer, output_ids=output_ids)

    async def _stream_outputs(
        self, request: Request, writer: FrameWriter, run: Run, choice: int = 0, sent: int = 0
    ) -> None:
        """Turn a run's cumulative output into deltas, from its token number `sent` to its end."""
        writer.set_state("running")
        while True:
            new_ids = tuple(run.output.token_ids[sent:])
            finish = _finish_reason(
                request, new_ids[-1] if new_ids else None, run.output.finish_reason
            )
            if new_ids or finish:
                writer.add_tokens(choice, new_ids, _logprobs(request, run, sent), finish)
            if finish:
                self._record_metrics(request, writer, run, choice)
                return
            sent += len(new_ids)
            await run.step()

    def _record_metrics(
        self, request: Request, writer: FrameWriter, run: Run, choice: int = 0
    ) -> None:
        if choice == 0:
            writer.count_queue_time(run.queue_seconds())
        if not request.probe:
            self._metrics.record_request(run.handle.metrics_dict)


def _finish_reason(
    request: Request, last_token: int | None, reason: str | None
) -> ChoiceFinish | None:
    """The engine says `length` for a stop token that is also the last one allowed."""
    if reason == "stop" or last_token in request.stopping.stop_token_ids:
        return "stop"
    return None if reason is None else "length"


def _logprobs(request: Request, run: Run, start: int) -> tuple[Logprobs, ...] | None:
    if (alternatives := request.sampling.logprobs) is None:
        return None
    token_ids, entries = run.output.token_ids[start:], (run.output.logprobs or [])[start:]
    if len(entries) < len(token_ids):  # some speculative samplers give none
        raise RequestFailed("invalid_request", "logprobs are not available from this worker")
    pairs = zip(token_ids, entries, strict=False)
    return tuple(to_logprobs(token_id, entry, alternatives) for token_id, entry in pairs)


def _uncached_if_scored(request: Request) -> Request:
    """The engine gives no logits for a cached prefix, and then shifts the prompt's logprobs."""
    if request.sampling.prompt_logprobs is None:
        return request
    return replace(request, cache_salt=single_use_salt())


def _prompt_logprobs(request: Request, run: Run) -> tuple[Logprobs, ...] | None:
    if (alternatives := request.sampling.prompt_logprobs) is None:
        return None
    prompt = request.prompt[: len(request.prompt) - request.resumed_tokens]
    try:
        return to_prompt_logprobs(prompt, run.output.prompt_logprobs or (), alternatives)
    except ValueError as error:
        raise RequestFailed("internal", f"prompt_logprobs failed: {error}") from None


def _add_first_token(
    request: Request, writer: FrameWriter, first: FirstToken, finish: ChoiceFinish | None
) -> None:
    wanted = request.sampling.logprobs is not None
    logprobs = (first.logprobs,) if wanted and first.logprobs is not None else None
    writer.add_tokens(0, (first.token_id,), logprobs, finish)
