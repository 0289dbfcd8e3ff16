"""What is done with a request on its sender's thread, so that it waits for no step."""

import time
from typing import TYPE_CHECKING, NamedTuple

from baton.contract import Emit, EngineInfo, OutputBatch, Request, Ticket, output_limit
from baton.engines.builtin.core.sequence import SequenceGroup
from baton.engines.builtin.handoff import Transport, ticket_problem

if TYPE_CHECKING:
    from baton.engines.builtin.vision.image_inputs import ImageInputs


class Arrival(NamedTuple):
    group: SequenceGroup
    recompute_cause: str | None  # why its ticket's KV cache will not be pulled
    arrived_at: float
    refusal: str | None = None


class InputProcessor:
    def __init__(
        self,
        info: EngineInfo,
        transport: Transport | None,
        images: "ImageInputs | None",
        emit: Emit,
    ) -> None:
        self._info = info
        self._transport = transport
        self._images = images
        self._emit = emit

    def receive(self, request: Request) -> Arrival:
        group = SequenceGroup(request, output_limit(request, self._info))
        ticket, cause, refusal = request.ticket, None, None
        if request.images and self._images is not None:
            refusal = self._images.receive(group)
        if ticket is not None and refusal is not None:
            self.release(ticket)
        elif ticket is not None:
            cause = self._take_ticket(group, ticket)
        return Arrival(group, cause, time.monotonic(), refusal)

    def release(self, ticket: Ticket) -> None:
        if ticket.lease is not None and self._transport is not None:
            self._transport.release(ticket.lease)
        if self._images is not None:
            self._images.service.release(ticket.images)

    def _take_ticket(self, group: SequenceGroup, ticket: Ticket) -> str | None:
        """Emit the first tokens and keep the lease alive. Return why there will be no pull."""
        if problem := ticket_problem(group, self._info):
            self.release(ticket)
            return problem
        group.prefill_found_tokens = ticket.cached_tokens
        frames = tuple(
            group.append(sequence, first.token_id, first.logprobs)
            for sequence, first in zip(group.sequences, ticket.first_tokens, strict=True)
        )
        self._emit(OutputBatch(frames))
        if not group.unfinished:
            self.release(ticket)
        elif ticket.lease is None or self._transport is None:
            return "one of the two workers runs without KV transfer"
        else:
            group.lease = ticket.lease
            self._transport.keep(ticket.lease)
        return None
