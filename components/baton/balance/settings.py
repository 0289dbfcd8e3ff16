"""Every flag of `python -m baton.balance`, which are the keys of a graph's `balance`."""

from dataclasses import dataclass
from functools import partial

from baton.errors import BatonError
from baton.settings.runtime import RuntimeSettings
from baton.settings.schema.setting import setting
from baton.settings.schema.values import to_milliseconds

_limits = partial(setting, group="Limits")
_pace = partial(setting, group="Pace")


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What the policy decides by. `baton plan` takes the same flags."""

    ttft: float | None = _limits(
        None,
        "The limit on the time to a first token: `500ms` or `2s`. A bare number is in ms. "
        "Required.",
        metavar="TIME",
        read=to_milliseconds,
    )
    itl: float | None = _limits(
        None,
        "The limit on the mean time between tokens. Required.",
        metavar="TIME",
        read=to_milliseconds,
    )
    min_prefill: int = _limits(1, "The fewest prefill workers to leave.", minimum=1)
    min_decode: int = _limits(1, "The fewest decode workers to leave.", minimum=1)
    high_water: float = _limits(
        0.8,
        "A side misses once its mean latency passes this share of the limit, since its slower "
        "requests are late by then.",
        above=0,
        maximum=1,
    )
    low_water: float = _limits(
        0.7,
        "A side gives a worker only if it should stay under this share of its limit without it.",
        above=0,
        maximum=1,
    )
    interval_seconds: float = _pace(1.0, "How often the workers are read.", minimum=0.1)
    window_seconds: float = _pace(
        5.0, "Latencies and loads are means over this long.", minimum=0.1, maximum=3600
    )
    patience_seconds: float = _pace(
        2.0, "How long a side must miss its limit before a worker moves.", minimum=0
    )
    cool_down_seconds: float = _pace(
        5.0, "The least time between two moves in the same direction.", minimum=0
    )
    reverse_seconds: float = _pace(
        30.0, "The least time before a move in the other direction.", minimum=0
    )

    def __post_init__(self) -> None:
        if self.ttft is None or self.itl is None:
            raise BatonError("the balancer needs both limits, such as `ttft: 2s` and `itl: 50ms`")
        if self.low_water >= self.high_water:
            raise BatonError(
                "low-water must be below high-water, or workers would swing to and fro"
            )
        if self.window_seconds < self.interval_seconds:
            raise BatonError("window-seconds must be at least interval-seconds")


@dataclass(frozen=True, kw_only=True)
class BalanceSettings(RuntimeSettings, Rules):
    """Move workers between prefill and decode, toward the side that misses its limit."""
