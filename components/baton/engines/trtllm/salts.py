"""The cache salts that the adapter uses itself, and the salt of blocks whose events name none."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

# The engine caches every prompt. Under this salt nobody finds a probe's.
PROBE_SALT = "baton-probe"
# The salt of a prompt with images begins like this. The router sees such a prompt unexpanded.
IMAGE_SALT = "baton-images-"
_SINGLE_USE_SALT = "baton-single-use-"

_EVENT_DELAY_SECONDS = 10  # a request's last event is read well within this time of its end


def single_use_salt() -> str:
    """A salt under which the engine finds nothing in its cache."""
    return _SINGLE_USE_SALT + secrets.token_hex(16)


def is_single_use(salt: str | None) -> bool:
    return salt is not None and salt.startswith(_SINGLE_USE_SALT)


def is_published(salt: str | None) -> bool:
    """Whether the router can use blocks with this salt."""
    return salt is None or not (
        salt == PROBE_SALT or salt.startswith((IMAGE_SALT, _SINGLE_USE_SALT))
    )


@dataclass(frozen=True, eq=False)
class _Prompt:
    token_ids: Sequence[int]
    salt: str | None


class RecentPrompts:
    """The prompts that are open or have just ended, in the order in which the engine got them."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._by_first_block: dict[tuple[int, ...], dict[_Prompt, None]] = {}
        self._ended: deque[tuple[float, _Prompt]] = deque()

    def add(self, token_ids: Sequence[int], salt: str | None) -> Callable[[], None]:
        """Return what to call, once, when the request ends."""
        self._forget_old()
        prompt = _Prompt(token_ids, salt)
        self._by_first_block.setdefault(self._key(prompt), {})[prompt] = None
        return lambda: self._ended.append((time.monotonic(), prompt))

    def salt_of(self, token_ids: tuple[int, ...], taken: Container[str | None]) -> str | None:
        """The salt of a new chain of blocks, or `PROBE_SALT` if no request explains it.

        The first block is already cached under the `taken` salts, so it is none of those.
        """
        # A prompt that is shorter than a block shares its first block with its answer.
        for length in range(self._block_size, 0, -1):
            for prompt in self._by_first_block.get(token_ids[:length], ()):
                shared = min(len(prompt.token_ids), len(token_ids))
                agrees = tuple(prompt.token_ids[:shared]) == token_ids[:shared]
                if agrees and prompt.salt not in taken:
                    return prompt.salt
        return PROBE_SALT

    def _key(self, prompt: _Prompt) -> tuple[int, ...]:
        return tuple(prompt.token_ids[: self._block_size])

    def _forget_old(self) -> None:
        while self._ended and self._ended[0][0] < time.monotonic() - _EVENT_DELAY_SECONDS:
            _, prompt = self._ended.popleft()
            key = self._key(prompt)
            del self._by_first_block[key][prompt]
            if not self._by_first_block[key]:
                del self._by_first_block[key]
