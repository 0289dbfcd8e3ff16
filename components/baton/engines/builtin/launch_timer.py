"""Says how late the next step can be launched without leaving the GPU idle.

A step that is launched as soon as the one before it begins cannot take a request that arrives
during that one. Launching it late gives such a request its first token a step sooner.
"""

from collections import deque

from baton.contract import StepLoad

_SAMPLES = 8
_SPARE_SECONDS = 0.0005  # for a sleep that ends late
# A step's end is seen only after the next launch, so a delay that is too long counts as step time.
# This shrinks it again within a few steps.
_TRUSTED_SHARE = 0.9


class LaunchTimer:
    def __init__(self) -> None:
        self._decode_steps: deque[tuple[StepLoad, float]] = deque(maxlen=_SAMPLES)
        self._launch_seconds: deque[float] = deque(maxlen=_SAMPLES)

    def record_launch(self, seconds: float) -> None:
        """The host's time to schedule and launch a step."""
        self._launch_seconds.append(seconds)

    def record_step(self, load: StepLoad, seconds: float) -> None:
        if load.decode_requests and not load.prefill_requests:
            self._decode_steps.append((load, seconds))

    def delay(self, running: StepLoad) -> float:
        """How long after the start of the running step the next one may be scheduled."""
        if len(self._decode_steps) < _SAMPLES:  # a few may all have been held up
            return 0.0
        least = min(seconds * _share(running, load) for load, seconds in self._decode_steps)
        return max(least * _TRUSTED_SHARE - max(self._launch_seconds) - _SPARE_SECONDS, 0.0)


def _share(running: StepLoad, measured: StepLoad) -> float:
    """The running step takes at least this share of the measured one's time."""
    return min(
        1.0,
        running.decode_requests / measured.decode_requests,
        running.decode_kv_tokens / measured.decode_kv_tokens,
    )
