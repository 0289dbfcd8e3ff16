"""The cache salts that the adapter uses itself, and the salt of blocks whose events name none."""

import operator
import secrets
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Literal

# The engine caches every prompt. This salt keeps a probe's blocks from matching any other.
PROBE_SALT = "baton-probe"
# The salt of a prompt with images begins like this. The router sees such a prompt unexpanded.
IMAGE_SALT = "baton-images-"
_SINGLE_USE_SALT = "baton-single-use-"

_EVENT_DELAY_SECONDS = 10  # a request's last event is read well within this time of its end

# Call it once, when a request ends, with whether it had any output.
OnEnd = Callable[[bool], None]


def single_use_salt() -> str:
    """A salt under which the engine finds nothing in its cache."""
    return _SINGLE_USE_SALT + secrets.token_hex(16)


def is_single_use(salt: str | None) -> bool:
    return salt is not None and salt.startswith(_SINGLE_USE_SALT)


def is_published(salt: str | None) -> bool:
    """Whether the router can use blocks with this salt."""
    if salt is None:
        return True
    return salt != PROBE_SALT and not salt.startswith((IMAGE_SALT, _SINGLE_USE_SALT))


@dataclass(eq=False)
class _Prompt:
    token_ids: Sequence[int]
    salt: str | None
    rank: int | None  # None if the engine chooses
    state: Literal["open", "answered", "aborted"] = "open"


class RecentPrompts:
    """The prompts that are open or have just ended, in the order in which the engine got them."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._by_first_block: dict[tuple[int, ...], dict[_Prompt, None]] = {}
        self._ended: deque[tuple[float, _Prompt]] = deque()

    def add(self, token_ids: Sequence[int], salt: str | None, rank: int | None) -> OnEnd:
        while self._ended and self._ended[0][0] < time.monotonic() - _EVENT_DELAY_SECONDS:
            self._forget(self._ended.popleft()[1])
        prompt = _Prompt(token_ids, salt, rank)
        self._by_first_block.setdefault(self._key(prompt), {})[prompt] = None

        def end(has_output: bool) -> None:
            prompt.state = "answered" if has_output else "aborted"
            self._ended.append((time.monotonic(), prompt))

        return end

    def take_salt(
        self, token_ids: tuple[int, ...], rank: int, taken: Container[str | None]
    ) -> str | None:
        """The salt of a new chain of blocks, or `PROBE_SALT` if no request matches it.

        The first block is already cached under the `taken` salts, so it is none of those.
        """
        # A prompt that is shorter than a block shares its first block with its answer.
        candidates = [
            prompt
            for length in range(self._block_size, 0, -1)
            for prompt in self._by_first_block.get(token_ids[:length], ())
            if prompt.salt not in taken
            and prompt.rank in (None, rank)
            and all(map(operator.eq, prompt.token_ids, token_ids))
        ]
        if not candidates:
            return PROBE_SALT
        # An aborted request may never have been computed.
        oldest = min(candidates, key=lambda prompt: prompt.state == "aborted")
        self._forget(oldest)
        return oldest.salt

    def record_eviction(self, first_block: tuple[int, ...], salt: str | None) -> None:
        """The requests that found this block in the cache cannot have stored a later chain."""
        for prompt in list(self._by_first_block.get(first_block, ())):
            if prompt.salt == salt and prompt.state != "open":
                self._forget(prompt)

    def _key(self, prompt: _Prompt) -> tuple[int, ...]:
        return tuple(prompt.token_ids[: self._block_size])

    def _forget(self, prompt: _Prompt) -> None:
        key = self._key(prompt)
        prompts = self._by_first_block.get(key, {})
        prompts.pop(prompt, None)
        if not prompts:
            self._by_first_block.pop(key, None)
