"""What is done with a request on its sender's thread, so that it waits for no step."""

import time
from typing import TYPE_CHECKING, NamedTuple

from baton.contract import Emit, EngineInfo, OutputBatch, Request, Ticket, output_limit
from baton.engines.builtin.core.sequence import Job
from baton.engines.builtin.handoff import Transport, ticket_problem

if TYPE_CHECKING:
    from baton.engines.builtin.vision.image_inputs import ImageJobs


class Arrival(NamedTuple):
    job: Job
    recompute_cause: str | None  # why its ticket's KV cache will not be pulled
    arrived_at: float
    refusal: str | None = None


class Intake:
    def __init__(
        self, info: EngineInfo, transport: Transport | None, images: "ImageJobs | None", emit: Emit
    ) -> None:
        self._info = info
        self._transport = transport
        self._images = images
        self._emit = emit

    def receive(self, request: Request) -> Arrival:
        job = Job(request, output_limit(request, self._info))
        ticket, cause, refusal = request.ticket, None, None
        if request.images and self._images is not None:
            refusal = self._images.receive(job)
        if ticket is not None and refusal is not None:
            self.release(ticket)
        elif ticket is not None:
            cause = self._take_ticket(job, ticket)
        return Arrival(job, cause, time.monotonic(), refusal)

    def release(self, ticket: Ticket) -> None:
        if ticket.lease is not None and self._transport is not None:
            self._transport.release(ticket.lease)
        if self._images is not None:
            self._images.service.release(ticket.images)

    def _take_ticket(self, job: Job, ticket: Ticket) -> str | None:
        """Emit the first tokens and keep the lease alive. Return why there will be no pull."""
        if problem := ticket_problem(job, self._info):
            self.release(ticket)
            return problem
        job.prefill_found_tokens = ticket.cached_tokens
        frames = tuple(
            job.append(sequence, first.token_id, first.logprobs)
            for sequence, first in zip(job.sequences, ticket.first_tokens, strict=True)
        )
        self._emit(OutputBatch(frames))
        if not job.unfinished:
            self.release(ticket)
        elif ticket.lease is None or self._transport is None:
            return "one of the two workers runs without KV transfer"
        else:
            job.lease = ticket.lease
            self._transport.keep(ticket.lease)
        return None
