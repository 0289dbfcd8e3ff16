"""What is simulated: everything that the layouts have in common, and one layout."""

from dataclasses import dataclass
from typing import Literal

from baton.balance.settings import Rules
from baton.bench.report.summary import LatencyLimits
from baton.bench.workloads.workload import Workload
from baton.planner.profile import Profile


@dataclass(frozen=True, kw_only=True)
class Scenario:
    profile: Profile
    workload: Workload
    workers: int
    limits: LatencyLimits
    rules: Rules
    num_kv_blocks: int
    max_batch_size: int
    link_bytes_per_second: float
    prefix_caching: bool
    exact: bool = False  # every token of every stream goes through the scheduler


@dataclass(frozen=True)
class ClusterLayout:
    kind: Literal["unsplit", "fixed", "balancer"]
    prefill: int  # at the start
    decode: int
    max_num_tokens: int

    @property
    def name(self) -> str:
        ratio = f"{self.prefill} prefill, {self.decode} decode"
        return {
            "unsplit": f"unsplit, {self.max_num_tokens:,} tokens a step",
            "fixed": ratio,
            "balancer": f"balancer, from {ratio}",
        }[self.kind]
