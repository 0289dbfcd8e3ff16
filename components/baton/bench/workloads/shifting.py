"""Traffic whose rate and lengths change from phase to phase. A pure function of a seed."""

import random
from dataclasses import dataclass

from baton.bench.workloads.synthetic import Lengths
from baton.bench.workloads.workload import MAX_REQUESTS, Call, Span
from baton.errors import BatonError


@dataclass(frozen=True)
class Phase:
    seconds: float
    rate: float
    input_tokens: Lengths
    output_tokens: Lengths


@dataclass(frozen=True, kw_only=True)
class Shifting:
    """Poisson arrivals of prompts that share nothing. A ramp is centred on a phase's end."""

    phase: tuple[Phase, ...]
    ramp_seconds: float = 0

    def __post_init__(self) -> None:
        if sum(each.seconds * each.rate for each in self.phase) > MAX_REQUESTS:
            raise BatonError(f"the phases would have over {MAX_REQUESTS:,} requests")
        if self.ramp_seconds > min(each.seconds for each in self.phase):
            raise BatonError("--ramp-seconds must not be longer than the shortest phase")

    def calls(self, seed: int) -> list[Call]:
        generator = random.Random(f"phases {seed}")
        calls: list[Call] = []
        for number, phase in enumerate(self.phase):
            for arrival in self._arrivals(number, generator):
                prompt = (Span(f"prompt {len(calls)}", phase.input_tokens.draw(generator)),)
                output = phase.output_tokens.draw(generator)
                calls.append(Call(prompt, output, arrival, group=f"phase {number + 1}"))
        if not calls:
            raise BatonError("no request arrives in these phases; raise their rates or seconds")
        return sorted(calls, key=lambda call: call.arrival or 0)

    def _arrivals(self, number: int, generator: random.Random) -> list[float]:
        phase, ramp = self.phase[number], self.ramp_seconds
        start = sum(each.seconds for each in self.phase[:number])
        rise, fall = ramp * (number > 0), ramp * (number < len(self.phase) - 1)
        first, last = start - rise / 2, start + phase.seconds + fall / 2
        times, now = [], first
        while (now := now + generator.expovariate(phase.rate)) < last:
            share = min((now - first) / rise if rise else 1, (last - now) / fall if fall else 1)
            if generator.random() < share:
                times.append(now)
        return times
