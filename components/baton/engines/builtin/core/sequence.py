"""A request inside the engine, and the sequence of tokens that each of its choices grows."""

import functools
import secrets
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from baton.contract import (
    ChoiceFinish,
    End,
    EndReason,
    Failure,
    Lease,
    Logprobs,
    Request,
    Ticket,
    Tokens,
)
from baton.engines.builtin.core.block_pool import BlockHash, hash_block, root_hash
from baton.engines.builtin.sampling.bad_words import BadWords
from baton.engines.builtin.vision.prompt import PlacedImage
from baton.engines.logits_processors import Processor

SequenceState = Literal["new", "waiting", "parked", "transferring", "running", "retired"]


class SequenceGroup:
    """Decides when choices end, and numbers the request's frames."""

    def __init__(self, request: Request, output_limit: int) -> None:
        self._take(request, output_limit)
        seed = request.sampling.seed
        self.seed = secrets.randbits(64) if seed is None else seed
        self.stop_token_ids = frozenset(request.stopping.stop_token_ids)
        self.guided = request.sampling.guide is not None
        self.masks_overdue = False  # its sequences then give way to others until the masks come
        self.allowed_mask: npt.NDArray[np.bool_] | None = None  # from its first draw on
        self.images: tuple[PlacedImage, ...] = ()  # once the prompt is expanded
        self.images_end = 0  # no embedding is needed from this position on
        self.added_tokens = 0
        self.embeddings: tuple[Any, ...] = ()  # a tensor for each image, unless never needed
        self.awaits_embeddings = False
        self.reads_history = False  # whether a token can be drawn only once the last is known
        self.lease: Lease | None = None  # the prompt's KV cache, while a pull is still to come
        self.found_tokens: int | None = None  # in this engine's prefix cache, at first admission
        self.prefill_found_tokens: int | None = None  # the same, from the ticket
        self.prompt_counted = False
        self.ended = False
        self._frames = 0

    def expand(self, request: Request, output_limit: int, images: tuple[PlacedImage, ...]) -> None:
        """Take the prompt with its images expanded, before anything has been done with it."""
        self.added_tokens = len(request.prompt) - self.prompt_len
        self.images = images
        self.images_end = images[-1].start + len(images[-1].image.token_ids)
        self._take(request, output_limit)

    @property
    def cached_tokens(self) -> int:
        found = self.prefill_found_tokens
        return (self.found_tokens or 0) if found is None else found

    @functools.cached_property
    def client_prompt(self) -> tuple[int, ...]:
        return self.request.prompt[: self.answer_start]

    @functools.cached_property
    def prompt_vocabulary(self) -> npt.NDArray[np.int64]:
        return np.unique(np.array(self.client_prompt, np.int64))

    @functools.cached_property
    def stop_tokens(self) -> npt.NDArray[np.int64]:
        return np.array(self.request.stopping.stop_token_ids, np.int64)

    @functools.cached_property
    def bad_words(self) -> BadWords:
        return BadWords(self.request.sampling.banned_sequences)

    @property
    def unfinished(self) -> list["Sequence"]:
        return [sequence for sequence in self.sequences if sequence.finish is None]

    def append(self, sequence: "Sequence", token_id: int, logprobs: Logprobs | None) -> Tokens:
        sequence.token_ids.append(token_id)
        sequence.mask = None
        if token_id in self.stop_token_ids:
            sequence.finish = "stop"
        elif len(sequence.token_ids) - self.prompt_len >= self.output_limit:
            sequence.finish = "length"
        return Tokens(
            self.request.request_id,
            self._next_number(),
            (token_id,),
            sequence.choice,
            None if logprobs is None else (logprobs,),
            sequence.finish,
            self.cached_tokens,
            self.added_tokens,
        )

    def natural_end(self) -> EndReason:
        return "length" if any(each.finish == "length" for each in self.sequences) else "stop"

    def end(
        self, reason: EndReason, failure: Failure | None = None, ticket: Ticket | None = None
    ) -> End:
        self.ended = True
        return End(self.request.request_id, self._next_number(), reason, failure, ticket)

    def _take(self, request: Request, output_limit: int) -> None:
        self.request = request
        self.prompt_len = len(request.prompt)
        self.answer_start = self.prompt_len - request.resumed_tokens
        self.output_limit = 1 if request.phase == "prefill" else output_limit
        self.sequences = [Sequence(self, choice) for choice in range(request.sampling.n)]

    def _next_number(self) -> int:
        self._frames += 1
        return self._frames - 1


class Sequence:
    """There is no prefill or decode phase, only tokens whose KV cache is computed or is not."""

    def __init__(self, group: SequenceGroup, choice: int) -> None:
        self.group = group
        self.choice = choice
        self.token_ids = list(group.request.prompt)
        self.finish: ChoiceFinish | None = None
        self.state: SequenceState = "new"
        self.followers: list[Sequence] = []  # choices that wait to share this one's prompt
        self.blocks: list[int] = []
        self.stored_blocks = 0  # how many of them the prefix cache knows
        self.computed = 0  # tokens whose step has landed
        self.launched = 0  # tokens whose step has been launched
        self.steps_in_flight = 0
        self.draw_row = 0  # where its latest step puts its next token
        self.processors: tuple[Processor, ...] = ()
        self.mask: bytes | None = None  # a bit for each token that its guide allows next
        self._digests: list[BlockHash] = []

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.group.answer_start :]

    @property
    def awaits_token(self) -> bool:
        """Whether its next input is still being drawn by a step in flight."""
        return self.launched == len(self.token_ids)

    @property
    def awaits_mask(self) -> bool:
        return self.group.guided and self.mask is None

    @property
    def tokens_due(self) -> int:
        return max(1, len(self.token_ids) - self.launched)

    @property
    def seats(self) -> int:
        return 1 + len(self.followers)

    def share_digests(self, other: "Sequence", blocks: int) -> None:
        """Take over the digests that another choice has for the first blocks."""
        self._digests = other._digests[:blocks]

    def digests(self, start: int, end: int, block_size: int) -> list[BlockHash]:
        """The digests of its full blocks from `start` to `end`."""
        while (index := len(self._digests)) < end:
            parent = self._digests[-1] if index else root_hash(self.group.request.cache_salt)
            token_ids = self.token_ids[index * block_size : (index + 1) * block_size]
            images = b""
            for each in self.group.images:
                if each.start // block_size == index:
                    images += each.start.to_bytes(4) + each.image.key
            self._digests.append(hash_block(parent, token_ids, images))
        return self._digests[start:end]
