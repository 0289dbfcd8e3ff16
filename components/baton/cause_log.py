"""A warning for each new cause of a fallback, and none for its repeats."""

import logging

_REMEMBERED_CAUSES = 256


class CauseLog:
    def __init__(self, logger: logging.Logger, template: str) -> None:
        self._logger = logger
        self._template = template
        self._logged: set[str] = set()

    def note(self, cause: str) -> None:
        if cause not in self._logged:
            if len(self._logged) >= _REMEMBERED_CAUSES:
                self._logged.clear()
            self._logged.add(cause)
            self._logger.warning(self._template, cause)

    def reset(self) -> None:
        """Log each cause anew, as after a recovery."""
        self._logged.clear()
