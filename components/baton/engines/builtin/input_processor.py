"""Turns a request into a sequence group on its sender's thread, so that it waits for no step."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from baton.arithmetic import ceil_div
from baton.contract import Emit, EngineInfo, Lease, OutputBatch, Request, Ticket, output_limit
from baton.engines.builtin.core import SequenceGroup
from baton.engines.builtin.handoff import Transport

if TYPE_CHECKING:
    from baton.engines.builtin.vision.image_inputs import ImageInputs


@dataclass
class NewRequest:
    group: SequenceGroup
    arrived_at: float
    refusal: str | None = None
    lease: Lease | None = None  # from its ticket, if the KV cache is to be pulled
    recompute_cause: str | None = None  # why the KV cache of its ticket is not


class InputProcessor:
    def __init__(
        self,
        info: EngineInfo,
        transport: Transport | None,
        images: "ImageInputs | None",
        emit: Emit,
    ) -> None:
        self.info = info
        self._transport = transport
        self._images = images
        self._emit = emit

    def process(self, request: Request) -> NewRequest:
        group = SequenceGroup(request, output_limit(request, self.info))
        new = NewRequest(group, time.monotonic())
        if request.images and self._images is not None:
            new.refusal = self._images.receive(group)
        if request.ticket is not None:
            if new.refusal is None:
                self._use_ticket(new, request.ticket)
            else:
                self.release(request.ticket)
        return new

    def release(self, ticket: Ticket) -> None:
        if ticket.lease is not None and self._transport is not None:
            self._transport.release(ticket.lease)
        if self._images is not None:
            self._images.service.release(ticket.images)

    def _use_ticket(self, new: NewRequest, ticket: Ticket) -> None:
        """Emit the first tokens at once, and keep the lease alive until the pull."""
        group = new.group
        if problem := self._ticket_problem(group, ticket):
            self.release(ticket)
            new.recompute_cause = problem
            return
        group.remote_cached_tokens = ticket.cached_tokens
        # A prefill worker that has not heard of a migration scores the answer so far too.
        group.prompt_logprobs = list((ticket.prompt_logprobs or ())[: group.output_start - 1])
        frames = tuple(
            group.append(sequence, first.token_id, first.logprobs)
            for sequence, first in zip(group.sequences, ticket.first_tokens, strict=True)
        )
        self._emit(OutputBatch(frames))
        if not group.unfinished:
            self.release(ticket)
        elif ticket.lease is None or self._transport is None:
            new.recompute_cause = "one of the two workers runs without KV transfer"
        else:
            new.lease = ticket.lease
            self._transport.keep(ticket.lease)

    def _ticket_problem(self, group: SequenceGroup, ticket: Ticket) -> str | None:
        """Why nothing in the ticket, not even its first tokens, can be trusted."""
        request, info = group.request, self.info
        if differences := info.layout.differences(ticket.layout):
            return f"the prefill worker differs from this one: {'; '.join(differences)}"
        if request.images and not group.images:
            return "the prefill worker had other images, or other --mm-processor-kwargs"
        num_blocks = ceil_div(len(request.prompt), info.layout.block_size)
        if (
            ticket.prompt_tokens != len(request.prompt)
            or len(ticket.first_tokens) != request.sampling.n
            or not all(0 <= first.token_id < info.vocab_size for first in ticket.first_tokens)
            or (ticket.lease is not None and len(ticket.lease.blocks) != num_blocks)
        ):
            return "the ticket was issued for another request"
        if group.needs_prompt_logits and len(ticket.prompt_logprobs or ()) < group.output_start - 1:
            return "the ticket lacks the prompt's logprobs"
        return None
