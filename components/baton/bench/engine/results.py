"""The figures of `baton bench engine`, as records for its JSON file and as lines of text."""

from collections.abc import Iterator

import msgspec

from baton.bench.jobs import Roofline
from baton.bench.workloads.synthetic import LengthRange
from baton.contract import EngineInfo

# A share has a name of its own, or an earlier release would take it for a whole model.
FORMAT, SHARE_FORMAT = "baton-bench-engine", "baton-bench-engine-share"


class DecodeStep(msgspec.Struct, frozen=True):
    context: int
    batch: int
    sampling: str
    ms: float

    def line(self) -> str:
        case = f"context {self.context}, batch {self.batch}, {self.sampling}"
        return f"decode step, {case}: {self.ms:.2f} ms"


class PromptStep(msgspec.Struct, frozen=True):
    """A step with a whole prompt and a token for each stream; without streams, all its steps."""

    tokens: int
    streams: int
    context: int  # of the streams
    ms: float

    def line(self) -> str:
        beside = f"beside {self.streams} streams" if self.streams else "alone"
        return f"prompt step, {self.tokens} tokens, {beside}: {self.ms:.2f} ms"


class Prefill(msgspec.Struct, frozen=True):
    prompts: int
    shortest: int
    longest: int
    sent: str
    tokens_per_second: float

    def line(self) -> str:
        case = f"{self.prompts} prompts of {self.shortest} to {self.longest}, {self.sent}"
        return f"prefill, {case}: {self.tokens_per_second:,.0f} tokens/s"


class Generation(msgspec.Struct):
    """Whole requests, sent at once. The times are those of each round."""

    batch: int
    input_tokens: LengthRange
    output_tokens: LengthRange
    total_output_tokens: int
    seconds: list[float]
    peer_seconds: list[float] = []

    def line(self) -> str:
        return f"generate, {self._rate(self.seconds)}"

    def baseline_line(self) -> str:
        ratio = min(self.peer_seconds) / min(self.seconds)
        return f"transformers, {self._rate(self.peer_seconds)} (engine: {ratio:.2f} times that)"

    def _rate(self, seconds: list[float]) -> str:
        case = f"batch {self.batch}, {self.input_tokens} in, {self.output_tokens} out"
        return f"{case}: {self.total_output_tokens / min(seconds):,.1f} output tokens/s"


class Share(msgspec.Struct, frozen=True, kw_only=True):
    """One rank that ran without the others: the sizes of what they would exchange, and its pool."""

    layers: int
    hidden_size: int
    vocab_size: int
    dtype: str  # of the hidden states, which an FP8 cache's layout does not tell
    kv_heads: int  # of this rank
    kv_pool_bytes: int


class EngineReport(msgspec.Struct):
    threads: int
    tensor_parallel_size: int = 1
    engine: EngineInfo | None = None
    share: Share | None = None  # at sizes above 1
    decode: list[DecodeStep] = []
    prompt_steps: list[PromptStep] = []
    prefill: list[Prefill] = []
    generation: list[Generation] = []
    floors: Roofline | None = None  # the JSON file's name for it


def roofline_lines(roofline: Roofline, report: EngineReport) -> Iterator[str]:
    yield f"floor, device copy: {roofline.copy_bytes_per_second / 1e9:,.1f} GB/s read and written"
    weights = "weights" if report.share is None else "this rank's weights"
    step = _longest_context(report, min(roofline.products_ms))
    yield (
        f"floor, reading {roofline.weight_bytes / 1e9:.2f} GB of {weights} at that rate: "
        f"{roofline.weights_read_ms:.2f} ms (engine at batch {step.batch}, context "
        f"{step.context}: {step.ms / roofline.weights_read_ms:.2f} times that)"
    )
    products = f"floor, matrix products ({roofline.method})"
    for batch, ms in roofline.products_ms.items():
        step = _longest_context(report, batch)
        yield f"{products}, batch {batch}: {ms:.2f} ms (engine: {step.ms / ms:.2f} times that)"
    rate = roofline.prefill_tokens_per_second
    yield (
        f"{products}, {roofline.prefill_tokens} tokens: {rate:,.0f} tokens/s "
        f"(engine: {report.prefill[0].tokens_per_second / rate:.0%} of that)"
    )


def _longest_context(report: EngineReport, batch: int) -> DecodeStep:
    steps = [step for step in report.decode if step.batch == batch]
    return max(steps, key=lambda step: step.context)
