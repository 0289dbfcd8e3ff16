"""Made-up workloads. Each is a pure function of its fields and a seed."""

import random
from dataclasses import dataclass

from baton.bench.workloads.workload import Call, Span, Workload, arrival_times


@dataclass(frozen=True)
class Lengths:
    """A number of tokens, drawn evenly from `low` to `high`."""

    low: int
    high: int

    def draw(self, generator: random.Random) -> int:
        return generator.randint(self.low, self.high)

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low} to {self.high}"


@dataclass(frozen=True, kw_only=True)
class Fixed:
    """Prompts that share nothing."""

    requests: int = 32
    input_tokens: Lengths = Lengths(128, 128)
    output_tokens: Lengths = Lengths(64, 64)

    def calls(self, seed: int) -> list[Call]:
        generator = random.Random(seed)
        return [
            Call(
                (Span(f"prompt {index}", self.input_tokens.draw(generator)),),
                self.output_tokens.draw(generator),
            )
            for index in range(self.requests)
        ]


@dataclass(frozen=True, kw_only=True)
class SharedPrefix(Fixed):
    """Each prompt is one of a few prefixes, and then `input_tokens` of its own."""

    input_tokens: Lengths = Lengths(32, 32)
    prefixes: int = 4
    prefix_tokens: Lengths = Lengths(512, 512)

    def calls(self, seed: int) -> list[Call]:
        generator = random.Random(f"prefixes {seed}")
        spans = [
            Span(f"prefix {index}", self.prefix_tokens.draw(generator))
            for index in range(self.prefixes)
        ]
        # Equal shares in a random order: a fixed cycle could fall in step with round-robin.
        chosen = [spans[index % self.prefixes] for index in range(self.requests)]
        generator.shuffle(chosen)
        return [
            Call((prefix, *call.prompt), call.output_tokens)
            for prefix, call in zip(chosen, super().calls(seed), strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class MultiTurn:
    """Interleaved conversations, each about a document of its own.

    A turn repeats the last prompt, and adds an answer and a question. That answer is made up, so
    that every server gets the same prompts.
    """

    conversations: int = 8
    turns: int = 4
    document_tokens: Lengths = Lengths(600, 600)
    input_tokens: Lengths = Lengths(32, 32)
    output_tokens: Lengths = Lengths(32, 32)

    def calls(self, seed: int) -> list[Call]:
        generator = random.Random(seed)
        calls: list[Call] = []
        latest: dict[int, int] = {}
        for turn in range(self.turns):
            # A new order each round: a fixed one could fall in step with round-robin.
            for number in generator.sample(range(self.conversations), self.conversations):
                after = latest.get(number)
                history: tuple[Span, ...]
                if after is None:
                    history = (Span(f"document {number}", self.document_tokens.draw(generator)),)
                else:
                    answer = Span(f"answer {number} {turn}", calls[after].output_tokens)
                    history = (*calls[after].prompt, answer)
                question = Span(f"question {number} {turn}", self.input_tokens.draw(generator))
                output = self.output_tokens.draw(generator)
                group = "follow-up" if turn else "first turn"
                latest[number] = len(calls)
                calls.append(Call((*history, question), output, after=after, group=group))
        return calls


@dataclass(frozen=True, kw_only=True)
class Mixed(Fixed):
    """Long prompts that arrive at even intervals, among running streams."""

    requests: int = 16
    input_tokens: Lengths = Lengths(32, 32)
    output_tokens: Lengths = Lengths(128, 128)
    long_requests: int = 4
    long_rate: float = 0.25
    long_input_tokens: Lengths = Lengths(1500, 1500)
    long_output_tokens: Lengths = Lengths(8, 8)

    def calls(self, seed: int) -> list[Call]:
        return [Call(c.prompt, c.output_tokens, group="stream") for c in super().calls(seed)]

    def with_long_prompts(self, streams: Workload, seed: int) -> Workload:
        generator = random.Random(f"long {seed}")
        # None comes at 0, when no stream runs yet.
        times = arrival_times(self.long_requests + 1, self.long_rate, "even", seed)[1:]
        long = (
            Call(
                (Span(f"long {index}", self.long_input_tokens.draw(generator)),),
                self.long_output_tokens.draw(generator),
                arrival=time,
                group="long",
            )
            for index, time in enumerate(times)
        )
        return Workload((*streams.calls, *long), streams.concurrency)
