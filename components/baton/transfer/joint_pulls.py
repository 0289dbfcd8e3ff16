"""Pulls that consist of several parts. One counts only if every part did."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from baton.transfer.events import Pull, PullEnded, PullSettled, TransferCrashed, TransferEvent


@dataclass
class _JointPull:
    pull: Pull
    unsettled: set[int]
    unended: set[int]
    ends: list[PullEnded] = field(default_factory=list)


class JointPulls:
    """Turns the events of the parts into the whole's, and passes on others. Any thread may call."""

    def __init__(self, post: Callable[[TransferEvent | TransferCrashed], None]) -> None:
        self._post = post
        self._numbers = itertools.count()
        self._open: dict[int, _JointPull] = {}
        self._lock = threading.Lock()

    def open(self, pull: Pull, num_parts: int) -> list[int]:
        """Return a number for each part, which its `Pull` must carry."""
        with self._lock:
            numbers = list(itertools.islice(self._numbers, num_parts))
            self._open |= dict.fromkeys(numbers, _JointPull(pull, set(numbers), set(numbers)))
        return numbers

    def handle(self, event: TransferEvent | TransferCrashed) -> None:
        """Each part ends within the timeout, so a failure can wait for the others."""
        if not isinstance(event, PullEnded | PullSettled):
            self._post(event)
            return
        number = event.pull.number
        with self._lock:
            joint = self._open[number]
            if isinstance(event, PullSettled):
                joint.unsettled.remove(number)
                if not joint.unsettled:
                    self._post(PullSettled(joint.pull))
            else:
                joint.unended.remove(number)
                joint.ends.append(event)
                if not joint.unended:
                    self._post(_end_of(joint))
            if number not in joint.unsettled | joint.unended:
                del self._open[number]


def _end_of(joint: _JointPull) -> PullEnded:
    transports = [end.transport for end in joint.ends if end.transport]
    return PullEnded(
        joint.pull,
        next((end.failure for end in joint.ends if end.failure is not None), None),
        sum(end.num_bytes for end in joint.ends),
        max(end.seconds for end in joint.ends),
        min(transports, key=lambda each: each.is_direct, default=None),  # the slowest decides
    )
