"""Traffic whose rate and lengths change from phase to phase. A pure function of a seed."""

import random
from dataclasses import dataclass

from baton.bench.workloads.synthetic import LengthRange
from baton.bench.workloads.workload import MAX_REQUESTS, RequestSpec, Segment
from baton.errors import BatonError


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
        rise, fall = ramp * (number > 0), ramp * (number < len(self.phase) - 1)
        first, last = start - rise / 2, start + phase.seconds + fall / 2
        times, now = [], first
        while (now := now + rng.expovariate(phase.rate)) < last:
            share = min((now - first) / rise if rise else 1, (last - now) / fall if fall else 1)
            if rng.random() < share:
                times.append(now)
        return times
