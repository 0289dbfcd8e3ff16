"""Synthetic datasets. Each is a pure function of its fields and a seed."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from baton.bench.workloads.workload import (
    MAX_REQUESTS,
    RequestSpec,
    Segment,
    Workload,
    arrival_times,
)
from baton.errors import BatonError

TurnOrder = Literal["shuffled", "fixed"]


@dataclass(frozen=True)
class LengthRange:
    """A number of tokens, drawn evenly from `low` to `high`."""

    low: int
    high: int

    def draw(self, rng: random.Random) -> int:
        return rng.randint(self.low, self.high)

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low} to {self.high}"


@dataclass(frozen=True, kw_only=True)
class Fixed:
    """Prompts that share nothing."""

    requests: int = 32
    input_tokens: LengthRange = LengthRange(128, 128)
    output_tokens: LengthRange = LengthRange(64, 64)

    def sample(self, seed: int) -> list[RequestSpec]:
        rng = random.Random(seed)
        return [
            RequestSpec(
                (Segment(f"prompt {index}", self.input_tokens.draw(rng)),),
                self.output_tokens.draw(rng),
            )
            for index in range(self.requests)
        ]


@dataclass(frozen=True, kw_only=True)
class SharedPrefix(Fixed):
    """Each prompt is one of a few prefixes, and then `input_tokens` of its own."""

    input_tokens: LengthRange = LengthRange(32, 32)
    prefixes: int = 4
    prefix_tokens: LengthRange = LengthRange(512, 512)

    def sample(self, seed: int) -> list[RequestSpec]:
        rng = random.Random(f"prefixes {seed}")
        segments = [
            Segment(f"prefix {index}", self.prefix_tokens.draw(rng))
            for index in range(self.prefixes)
        ]
        # Equal shares in a random order: a fixed cycle could fall in step with round-robin.
        chosen = [segments[index % self.prefixes] for index in range(self.requests)]
        rng.shuffle(chosen)
        return [
            RequestSpec((prefix, *request.prompt), request.output_tokens)
            for prefix, request in zip(chosen, super().sample(seed), strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class MultiTurn:
    """Interleaved conversations, each about a document of its own.

    A turn repeats the last prompt, and adds an answer and a question. That answer is made up, so
    that every server gets the same prompts.
    """

    conversations: int = 8
    turns: int = 4
    turn_order: TurnOrder = "shuffled"
    document_tokens: LengthRange = LengthRange(600, 600)
    input_tokens: LengthRange = LengthRange(32, 32)
    output_tokens: LengthRange = LengthRange(32, 32)

    def sample(self, seed: int) -> list[RequestSpec]:
        rng = random.Random(seed)
        requests: list[RequestSpec] = []
        latest: dict[int, int] = {}  # the index of each conversation's last turn
        for turn in range(self.turns):
            for number in self._round(rng):
                after = latest.get(number)
                history: tuple[Segment, ...]
                if after is None:
                    history = (Segment(f"document {number}", self.document_tokens.draw(rng)),)
                else:
                    answer = Segment(f"answer {number} {turn}", requests[after].output_tokens)
                    history = (*requests[after].prompt, answer)
                question = Segment(f"question {number} {turn}", self.input_tokens.draw(rng))
                output = self.output_tokens.draw(rng)
                group = "follow-up" if turn else "first turn"
                latest[number] = len(requests)
                requests.append(RequestSpec((*history, question), output, after=after, group=group))
        return requests

    def _round(self, rng: random.Random) -> list[int]:
        """A fixed order is a cache's worst case, but could fall in step with round-robin."""
        numbers = list(range(self.conversations))
        return numbers if self.turn_order == "fixed" else rng.sample(numbers, len(numbers))


@dataclass(frozen=True, kw_only=True)
class Mixed(Fixed):
    """Long prompts that arrive at even intervals, among running streams."""

    requests: int = 16
    input_tokens: LengthRange = LengthRange(32, 32)
    output_tokens: LengthRange = LengthRange(128, 128)
    long_requests: int = 4
    long_rate: float = 0.25
    long_input_tokens: LengthRange = LengthRange(1500, 1500)
    long_output_tokens: LengthRange = LengthRange(8, 8)

    def sample(self, seed: int) -> list[RequestSpec]:
        return [replace(request, group="stream") for request in super().sample(seed)]

    def with_long_prompts(self, streams: Workload, seed: int) -> Workload:
        rng = random.Random(f"long {seed}")
        # The arrival at 0 is left out, since no stream runs by then.
        times = arrival_times(self.long_requests + 1, self.long_rate, "even", seed)[1:]
        long = (
            RequestSpec(
                (Segment(f"long {index}", self.long_input_tokens.draw(rng)),),
                self.long_output_tokens.draw(rng),
                arrival=time,
                group="long",
            )
            for index, time in enumerate(times)
        )
        return Workload((*streams.requests, *long), streams.concurrency)


@dataclass(frozen=True)
class TrafficPhase:
    seconds: float
    rate: float
    input_tokens: LengthRange
    output_tokens: LengthRange


@dataclass(frozen=True, kw_only=True)
class Shifting:
    """Poisson arrivals of prompts that share nothing. A ramp is centred on a phase's end."""

    phase: tuple[TrafficPhase, ...]
    ramp_seconds: float = 0

    def __post_init__(self) -> None:
        if sum(phase.seconds * phase.rate for phase in self.phase) > MAX_REQUESTS:
            raise BatonError(f"the phases would have over {MAX_REQUESTS:,} requests")
        if self.ramp_seconds > min(phase.seconds for phase in self.phase):
            raise BatonError("--ramp-seconds must not be longer than the shortest phase")

    def sample(self, seed: int) -> list[RequestSpec]:
        rng = random.Random(f"phases {seed}")
        requests: list[RequestSpec] = []
        for number, phase in enumerate(self.phase):
            for arrival in self._arrivals(number, rng):
                prompt = (Segment(f"prompt {len(requests)}", phase.input_tokens.draw(rng)),)
                output = phase.output_tokens.draw(rng)
                requests.append(RequestSpec(prompt, output, arrival, group=f"phase {number + 1}"))
        if not requests:
            raise BatonError("no request arrives in these phases; raise their rates or seconds")
        return sorted(requests, key=lambda request: request.arrival or 0)

    def _arrivals(self, number: int, rng: random.Random) -> list[float]:
        phase, ramp = self.phase[number], self.ramp_seconds
        start = sum(earlier.seconds for earlier in self.phase[:number])
        rise = ramp if number > 0 else 0
        fall = ramp if number < len(self.phase) - 1 else 0
        first, last = start - rise / 2, start + phase.seconds + fall / 2
        times, now = [], first
        while (now := now + rng.expovariate(phase.rate)) < last:
            # Within a ramp, only a share of the arrivals is kept.
            share = min((now - first) / rise if rise else 1, (last - now) / fall if fall else 1)
            if rng.random() < share:
                times.append(now)
        return times
