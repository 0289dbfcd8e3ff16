"""Whether TensorRT-LLM gets on with its work, as far as that shows from outside it."""

import time


class Progress:
    def __init__(self, transfer_timeout_ms: int | None) -> None:
        # Until then it may be silent with reason: it waits for a pull, or for the blocks of one.
        self._patience = (transfer_timeout_ms or 0) / 1000
        self._noted_at = time.monotonic()

    def note(self) -> None:
        """The engine has answered, has run an iteration, or has been given work after a rest."""
        self._noted_at = time.monotonic()

    def mark(self) -> int | None:
        """As `Engine.progress`, for an engine with open requests."""
        noted_at = self._noted_at
        return None if time.monotonic() - noted_at < self._patience else int(noted_at * 1000)
