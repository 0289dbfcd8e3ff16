"""One request's frames, and its share of the counters."""

from baton.contract import (
    ChoiceFinish,
    End,
    EndReason,
    Failure,
    Logprobs,
    Request,
    Ticket,
    Tokens,
    TransferReport,
)
from baton.engines.trtllm.output_batcher import OutputBatcher, RequestState


class FrameWriter:
    def __init__(self, request: Request, batcher: OutputBatcher) -> None:
        self.cached_tokens = 0
        self.prompt_logprobs: dict[int, tuple[Logprobs, ...]] = {}  # until a choice's first frame
        self._added_tokens = 0
        self._ended = False
        self._request = request
        self._batcher = batcher
        self._counted = not request.probe
        self._number = 0
        self._state: RequestState | None = None
        self._finishes: set[ChoiceFinish | None] = set()
        self._transfer_open = request.phase == "decode"
        self.set_state("waiting")

    def expand(self, request: Request) -> None:
        """Take the request with its images expanded."""
        self._added_tokens = len(request.prompt) - len(self._request.prompt)
        self._request = request

    def set_state(self, state: RequestState | None) -> None:
        if self._counted and state != self._state and not self._ended:
            if self._state is not None:
                self._batcher.requests[self._state] -= 1
            if state is not None:
                self._batcher.requests[state] += 1
            self._batcher.schedule()
        self._state = state

    def count_computed_prompt(self, cached: int) -> int:
        """Return the cached share. The last token is always computed, for its logits."""
        length = len(self._request.prompt)
        cached = min(cached, length - 1)
        if self._counted:
            self._batcher.prompt_tokens.update({"cached": cached, "computed": length - cached})
        return cached

    def count_queue_time(self, seconds: float | None) -> None:
        if self._counted and seconds is not None:
            self._batcher.add_queue_time(seconds)

    def end_transfer(self, report: TransferReport) -> None:
        """A decode request reports one outcome: the first that it is given."""
        if self._transfer_open and self._counted:
            self._batcher.add_transfer(report)
            if report.outcome == "ok":
                self._batcher.prompt_tokens["transferred"] += len(self._request.prompt)
        self._transfer_open = False

    def add_tokens(
        self,
        choice: int,
        token_ids: tuple[int, ...],
        logprobs: tuple[Logprobs, ...] | None,
        finish: ChoiceFinish | None,
    ) -> None:
        if self._ended:  # another choice can take one more step before it is cancelled
            return
        self._batcher.add_frame(
            Tokens(
                self._request.request_id,
                self._number,
                token_ids,
                choice,
                logprobs,
                finish,
                self.cached_tokens,
                self._added_tokens,
                self.prompt_logprobs.pop(choice, None),
            )
        )
        self._number += 1
        self._finishes.add(finish)
        if self._counted:
            self._batcher.generated_tokens += len(token_ids)

    def finish(self, ticket: Ticket | None) -> None:
        cut_short = ticket is not None or "length" in self._finishes
        self._end("length" if cut_short else "stop", ticket=ticket)

    def fail(self, failure: Failure) -> None:
        self._end("error", failure)

    def cancel(self) -> None:
        self._end("cancelled")

    def _end(
        self, reason: EndReason, failure: Failure | None = None, ticket: Ticket | None = None
    ) -> None:
        self.end_transfer(TransferReport("cancelled"))
        self.set_state(None)
        self._ended = True
        self._batcher.add_frame(
            End(self._request.request_id, self._number, reason, failure, ticket)
        )
