"""A request inside the engine, which is a group with one sequence of tokens for each choice."""

import functools
import itertools
import secrets
from typing import Any, Literal

from baton.contract import (
    ChoiceFinish,
    End,
    EndReason,
    Failure,
    Logprobs,
    Request,
    Ticket,
    Tokens,
)
from baton.engines.builtin.core.block_hash import BlockHash, hash_block, root_hash
from baton.engines.builtin.core.drafter import Draft
from baton.engines.builtin.sampling.state import SamplingState
from baton.engines.builtin.vision.prompt import PlacedImage
from baton.engines.logits_processors import Processor

SequenceStatus = Literal[
    "new",
    "waiting",
    "waiting_for_encoder",
    "waiting_for_mask",
    "deferred",
    "loading",
    "running",
    "finished",
]

_seq_ids = itertools.count()


class SequenceGroup:
    """It checks the stop conditions of its sequences, and numbers the request's output frames."""

    def __init__(self, request: Request, max_tokens: int) -> None:
        self._set_prompt(request, max_tokens)
        seed = request.sampling.seed
        self.seed = secrets.randbits(64) if seed is None else seed
        self.stop_token_ids = frozenset(request.stopping.stop_token_ids)
        self.guided = request.sampling.guide is not None
        self.masks_overdue = False  # its sequences then give way to others until the masks come
        self.needs_output_ids = False  # then a token is sampled only once the last is on the host
        self.images: tuple[PlacedImage, ...] = ()  # set when the prompt is expanded
        self.images_end = 0  # no embedding is needed from this position on
        self.added_tokens = 0  # by the expansion
        self.embeddings: tuple[Any, ...] = ()  # a tensor for each image, if they were needed
        self.embeddings_requested = False
        self.local_cached_tokens: int | None = None  # prefix cache hits here, at first admission
        self.remote_cached_tokens: int | None = None  # those on the prefill worker, from the ticket
        # For each prompt token after the first, as far as they are known. A preemption keeps them.
        self.prompt_logprobs: list[Logprobs] = []
        self.prompt_counted = False  # in the engine's statistics
        self.arrival = 0  # its number among the scheduler's requests
        self.times_passed = 0  # while it was the oldest that waited
        self.times_preempted = 0
        self.ended = False
        self._frame_numbers = itertools.count()

    def expand(self, request: Request, max_tokens: int, images: tuple[PlacedImage, ...]) -> None:
        """Take the prompt with its images expanded. Call it before the group is scheduled."""
        self.added_tokens = len(request.prompt) - self.prompt_len
        self.images = images
        self.images_end = images[-1].start + len(images[-1].image.token_ids)
        self._set_prompt(request, max_tokens)

    @property
    def cached_tokens(self) -> int:
        """The prefix cache hits that the client is told of."""
        if self.remote_cached_tokens is not None:
            return self.remote_cached_tokens
        return self.local_cached_tokens or 0

    @property
    def was_admitted(self) -> bool:
        return self.local_cached_tokens is not None

    @property
    def needs_prompt_logits(self) -> bool:
        """Whether some of the prompt logprobs that the request asks for are still unknown."""
        is_asked = self.request.sampling.prompt_logprobs is not None
        return is_asked and len(self.prompt_logprobs) < self.output_start - 1

    def scored_ids(self, start: int, end: int) -> tuple[int, ...]:
        """The prompt tokens whose logprobs are to be read from the logits at these positions."""
        if not self.needs_prompt_logits:
            return ()
        return self.request.prompt[start + 1 : min(end + 1, self.output_start)]

    def reported_prompt_logprobs(self) -> tuple[Logprobs, ...] | None:
        is_asked = self.request.sampling.prompt_logprobs is not None
        return tuple(self.prompt_logprobs) if is_asked else None

    @functools.cached_property
    def sampling_state(self) -> SamplingState:
        return SamplingState(self.request)

    @property
    def unfinished(self) -> list["Sequence"]:
        return [sequence for sequence in self.sequences if sequence.finish_reason is None]

    @property
    def finish_reason(self) -> EndReason:
        """The whole request's, once every sequence has its own."""
        reasons = {sequence.finish_reason for sequence in self.sequences}
        return "length" if "length" in reasons else "stop"

    def append(self, sequence: "Sequence", token_id: int, logprobs: Logprobs | None) -> Tokens:
        is_first = len(sequence.token_ids) == self.prompt_len
        sequence.token_ids.append(token_id)
        sequence.mask, sequence.draft, sequence.draft_masks = None, None, []
        if token_id in self.stop_token_ids:
            sequence.finish_reason = "stop"
        elif len(sequence.token_ids) - self.prompt_len >= self.max_tokens:
            sequence.finish_reason = "length"
        return Tokens(
            self.request.request_id,
            next(self._frame_numbers),
            (token_id,),
            sequence.choice,
            None if logprobs is None else (logprobs,),
            sequence.finish_reason,
            self.cached_tokens,
            self.added_tokens,
            self.reported_prompt_logprobs() if is_first else None,
        )

    def end(
        self, reason: EndReason, failure: Failure | None = None, ticket: Ticket | None = None
    ) -> End:
        self.ended = True
        return End(self.request.request_id, next(self._frame_numbers), reason, failure, ticket)

    def _set_prompt(self, request: Request, max_tokens: int) -> None:
        self.request = request
        self.prompt_len = len(request.prompt)
        # A migrated request's prompt ends with the output that it had so far.
        self.output_start = self.prompt_len - request.resumed_tokens
        self.max_tokens = 1 if request.phase == "prefill" else max_tokens
        self.sequences = [Sequence(self, choice) for choice in range(request.sampling.n)]


class Sequence:
    """It has no prefill or decode phase, only tokens whose KV cache is computed or is not."""

    def __init__(self, group: SequenceGroup, choice: int) -> None:
        self.seq_id = next(_seq_ids)
        self.group = group
        self.choice = choice
        self.token_ids = list(group.request.prompt)
        self.finish_reason: ChoiceFinish | None = None
        self.status: SequenceStatus = "new"
        self.children: list[Sequence] = []  # choices that fork from it once it has the prompt
        self.block_table: list[int] = []
        self.num_cached_blocks = 0  # how many of them are in the prefix cache
        self.num_computed_tokens = 0
        self.num_scheduled_tokens = 0  # the computed ones, and those of steps in flight
        self.num_uncached_tokens = 0  # what it had to compute when it began to wait
        self.steps_in_flight = 0
        self.processors: tuple[Processor, ...] = ()
        self.mask: bytes | None = None  # a bit for each token that its guide allows next
        self.draft: Draft | None = None  # None until the drafter is asked
        self.draft_masks: list[bytes] = []  # the mask after each drafted token that is allowed
        self._block_hashes: list[BlockHash] = []

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.group.output_start :]

    @property
    def input_pending(self) -> bool:
        """Whether its next input is still being sampled by a step in flight."""
        return self.num_scheduled_tokens == len(self.token_ids)

    @property
    def needs_mask(self) -> bool:
        return self.group.guided and self.mask is None

    @property
    def num_new_tokens(self) -> int:
        """How many tokens must be scheduled before the next one can be sampled."""
        return max(1, len(self.token_ids) - self.num_scheduled_tokens)

    @property
    def num_seqs(self) -> int:
        return 1 + len(self.children)

    def share_block_hashes(self, parent: "Sequence", num_blocks: int) -> None:
        self._block_hashes = parent._block_hashes[:num_blocks]

    def block_hashes(self, start: int, end: int, block_size: int) -> list[BlockHash]:
        """The hashes of its full blocks from index `start` to `end`."""
        hashes = self._block_hashes
        for index in range(len(hashes), end):
            parent = hashes[-1] if hashes else root_hash(self.group.request.cache_salt)
            token_ids = self.token_ids[index * block_size : (index + 1) * block_size]
            images = b""
            for placed in self.group.images:
                if placed.start // block_size == index:
                    images += placed.start.to_bytes(4) + placed.image.key
            hashes.append(hash_block(parent, token_ids, images))
        return hashes[start:end]
