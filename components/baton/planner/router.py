"""A model of Dynamo's `kv` router for one role, with the frontend's default weights."""

from collections import defaultdict

from baton.engines.builtin.core import SequenceGroup
from baton.frontend.settings import FrontendSettings
from baton.planner.worker import SimulatedWorker

_WEIGHTS = FrontendSettings()


class Router:
    """Costs are in blocks. Like the real one, it counts only the requests that it has sent."""

    def __init__(self, workers: list[SimulatedWorker], *, credits_cache: bool) -> None:
        self.workers = workers
        self._credits_cache = credits_cache
        self._prompt_blocks = defaultdict[SimulatedWorker, float](float)  # still to compute
        self._costs = defaultdict[SimulatedWorker, float](float)

    def choose(self, group: SequenceGroup) -> tuple[SimulatedWorker, int]:
        """The cheapest worker, and how many of the prompt's blocks it lacks."""
        pool = self.workers[0].pool
        blocks = pool.blocks_for(group.prompt_len)
        if self._credits_cache:
            hashes = group.sequences[0].block_hashes(0, blocks - 1, pool.block_size)
            found = {worker: len(worker.pool.find_prefix(hashes)) for worker in self.workers}
            chosen = min(
                found,
                key=lambda worker: (
                    self._costs[worker] - self._credit(worker, blocks, found[worker])
                ),
            )
            blocks -= found[chosen]
        else:
            chosen = min(self.workers, key=self._costs.__getitem__)
        # Equal workers take turns.
        self.workers.remove(chosen)
        self.workers.append(chosen)
        return chosen, blocks

    def add_load(
        self, worker: SimulatedWorker, *, prompt: int = 0, held: int = 0, requests: int = 0
    ) -> None:
        """Add to a worker's blocks to compute, blocks held and requests, or take from them."""
        self._prompt_blocks[worker] += prompt
        self._costs[worker] += (
            _WEIGHTS.router_prefill_load_scale * prompt
            + held
            + _WEIGHTS.router_decode_active_request_weight * requests
        )

    def _credit(self, worker: SimulatedWorker, blocks: int, found: int) -> float:
        credit = _WEIGHTS.router_kv_overlap_score_credit * found
        return _WEIGHTS.router_prefill_load_scale * min(
            credit, self._prompt_blocks[worker] + blocks
        )
