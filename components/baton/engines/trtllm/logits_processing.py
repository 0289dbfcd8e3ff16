"""The logits processor that travels, pickled, into TensorRT-LLM's processes."""

import contextlib
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from baton.contract import Stopping
from baton.engines.logits_processors import (
    Processor,
    ProcessorInfo,
    build_processors,
    resolve_factories,
)

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)


@dataclass
class RequestLogitsProcessor:
    """Applies the bias, users' processors, then the masks that the engine lacks or gets wrong.

    The engine's min_tokens holds back one stop token only, and older releases ignore banned words.
    Its `embedding_bias` is a whole vocabulary of floats that it uploads again at every step, and
    with drafts in the batch it adds them to the rows of other requests.
    """

    info: ProcessorInfo
    stopping: Stopping
    prompt_length: int
    factory_names: tuple[str, ...]
    failure_file: Path
    resumed_tokens: int = 0
    _processors: tuple[Processor, ...] | None = field(default=None, init=False)
    _bias: "tuple[torch.Tensor, torch.Tensor] | None" = field(default=None, init=False)

    @property
    def needed(self) -> bool:
        sampling, stopping = self.info.sampling, self.stopping
        edits = sampling.logit_bias or sampling.allowed_token_ids or sampling.banned_sequences
        return bool(
            self.factory_names or edits or (stopping.min_tokens and stopping.stop_token_ids)
        )

    def failure(self) -> str | None:
        """In the adapter's process: what a user's processor has raised in the engine's, if any."""
        if not self.factory_names or not self.failure_file.exists():
            return None
        message = self.failure_file.read_text()
        self.failure_file.unlink()
        return message

    def __call__(
        self,
        req_id: int,
        logits: "torch.Tensor",
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> None:
        import torch

        with contextlib.ExitStack() as stack:
            if stream_ptr is not None:
                stream = torch.cuda.ExternalStream(stream_ptr)  # type: ignore[no-untyped-call]
                stack.enter_context(torch.cuda.stream(stream))
            self._apply_bias(logits[0, 0])
            self._apply_processors(token_ids[0], logits[0, 0])
            self._apply_masks(token_ids[0], logits[0, 0])

    def _apply_bias(self, logits: "torch.Tensor") -> None:
        import torch

        if not self.info.sampling.logit_bias:
            return
        if self._bias is None:  # built here, where the device is known
            token_ids, biases = zip(*self.info.sampling.logit_bias, strict=True)
            self._bias = torch.tensor(token_ids, device=logits.device), logits.new_tensor(biases)
        logits.index_add_(0, *self._bias)

    def _apply_processors(self, context: list[int], logits: "torch.Tensor") -> None:
        try:
            if self._processors is None:  # built here, because a closure cannot be pickled
                self._processors = build_processors(
                    resolve_factories(self.factory_names), self.info
                )
            answer_start = self.prompt_length - self.resumed_tokens
            for processor in self._processors:
                processor(context[:answer_start], context[answer_start:], logits)
        except Exception as error:
            # Raising would fail the whole batch, and the engine carries no message back.
            logger.exception("A logits processor failed")
            self._processors = ()
            self.failure_file.write_text(f"{type(error).__name__}: {error}")

    def _apply_masks(self, context: list[int], logits: "torch.Tensor") -> None:
        sampling = self.info.sampling
        if sampling.allowed_token_ids is not None:
            allowed = list(sampling.allowed_token_ids)
            kept = logits[allowed]
            logits.fill_(-math.inf)
            logits[allowed] = kept
        banned = [
            word[-1]
            for word in sampling.banned_sequences
            if len(word) == 1 or tuple(context[1 - len(word) :]) == word[:-1]
        ]
        if len(context) - self.prompt_length < self.stopping.min_tokens:
            banned += self.stopping.stop_token_ids
        if banned:
            logits[banned] = -math.inf
