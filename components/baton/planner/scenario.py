"""What is simulated: everything that the layouts have in common, and one layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from baton.balance.settings import Rules
from baton.bench.report.summary import LatencyLimits
from baton.bench.workloads.workload import Workload
from baton.planner.worker_type import WorkerType


@dataclass(frozen=True, kw_only=True)
class Scenario:
    types: Mapping[int, WorkerType]  # by size
    workload: Workload
    limits: LatencyLimits
    rules: Rules
    link_bytes_per_second: float  # of each rank
    prefix_caching: bool
    exact: bool = False  # every token of every stream goes through the scheduler

    @property
    def description(self) -> str:
        return self.types[min(self.types)].profile.description


@dataclass(frozen=True)
class ClusterLayout:
    kind: Literal["unsplit", "fixed", "balancer"]
    prefill: int  # at the start
    decode: int
    max_num_tokens: int
    prefill_size: int = 1  # the GPUs of each worker
    decode_size: int = 1  # unsplit workers count as decode, and both sizes are theirs

    @property
    def sizes(self) -> tuple[int, int]:
        return self.prefill_size, self.decode_size

    def keeps_minimums(self, rules: Rules) -> bool:
        return self.prefill >= rules.min_prefill and self.decode >= rules.min_decode

    @property
    def name(self) -> str:
        unsplit, ratio = "unsplit", f"{self.prefill} prefill, {self.decode} decode"
        if self.sizes != (1, 1):
            unsplit = f"{self.decode} unsplit of size {self.decode_size}"
            ratio = (
                f"{self.prefill} prefill of size {self.prefill_size}, "
                f"{self.decode} decode of size {self.decode_size}"
            )
        return {
            "unsplit": f"{unsplit}, {self.max_num_tokens:,} tokens a step",
            "fixed": ratio,
            "balancer": f"balancer, from {ratio}",
        }[self.kind]
