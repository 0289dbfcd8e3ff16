"""Which part of a model each rank holds, and which numbers of ranks a model can have."""

from dataclasses import dataclass

from baton.arithmetic import ceil_div
from baton.engines.builtin.layers.fp8 import BLOCK_SIZE
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.mxfp4 import GROUP_SIZE
from baton.engines.builtin.models.slices import Slice
from baton.engines.builtin.models.unsupported import UnsupportedModelError
from baton.engines.builtin.ranks.group import RankGroup
from baton.transfer.block_parts import held_heads

# An MLP is cut where its scales change, or else where the tensor cores' tiles do.
_UNITS = {"fp8-blocks": BLOCK_SIZE, "mxfp4": GROUP_SIZE}
_TILE_UNIT = 16


@dataclass(frozen=True)
class Sharding:
    """The experts are divided into `expert_groups`, and the ranks of a group share each of its."""

    config: ModelConfig
    ranks: RankGroup
    expert_groups: int = 1

    @property
    def heads(self) -> Slice:
        return Slice.share(self.config.num_attention_heads, self.ranks.rank, self.ranks.size)

    @property
    def kv_heads(self) -> Slice:
        total = self.config.num_kv_heads
        return Slice(total, (held_heads(total, self.ranks.rank, self.ranks.size),))

    @property
    def vocabulary(self) -> Slice:
        """Only the last rank's may be shorter, since the logits are gathered."""
        total = self.config.vocab_size
        size = ceil_div(total, self.ranks.size)
        start = self.ranks.rank * size
        return Slice(total, (range(start, min(start + size, total)),))

    @property
    def experts(self) -> Slice:
        assert self.config.routing is not None
        group = self.ranks.rank // self._ranks_per_expert
        return Slice.share(self.config.routing.num_experts, group, self.expert_groups)

    @property
    def adds_expert_bias(self) -> bool:
        return self.ranks.rank % self._ranks_per_expert == 0

    @property
    def cuts_experts_badly(self) -> bool:
        """Whether an expert has so few blocks of FP8 scales that ranks cannot share it well."""
        blocks, count = self.config.narrowest_mlp // BLOCK_SIZE, self._ranks_per_expert
        has_blocks = self.config.routing is not None and self.config.weight_format == "fp8-blocks"
        is_uneven = blocks % count > 0 or blocks == 0
        return has_blocks and count > 1 and is_uneven and blocks < 4 * count

    def mlp(self, size: int) -> Slice:
        return self._inner(size, self.ranks.rank, self.ranks.size)

    def expert_mlp(self, size: int) -> Slice:
        return self._inner(size, self.ranks.rank % self._ranks_per_expert, self._ranks_per_expert)

    @property
    def _ranks_per_expert(self) -> int:
        return self.ranks.size // self.expert_groups

    def _inner(self, size: int, index: int, count: int) -> Slice:
        units = (_UNITS.get(self.config.weight_format or "", _TILE_UNIT), _TILE_UNIT)
        unit = next((each for each in units if size // each >= count), 1)
        return Slice.share(size, index, count, unit)


def require_fit(config: ModelConfig, size: int, expert_groups: int) -> None:
    """Raise `UnsupportedModelError`, with the sizes that would do."""
    if not config.is_native and size > 1:
        raise UnsupportedModelError(
            f"--tensor-parallel-size is {size}, but it runs on its code in transformers, where the "
            "only size is 1"
        )
    if size > 1 and not _fits(config, size):
        sizes = [each for each in range(1, config.num_attention_heads + 1) if _fits(config, each)]
        raise UnsupportedModelError(
            f"--tensor-parallel-size is {size}, which does not fit its "
            f"{config.num_attention_heads} attention heads, {config.num_kv_heads} KV heads and "
            f"MLPs; the sizes that do are {_listed(sizes)}"
        )
    routing = config.routing if config.is_native else None
    most = 1 if routing is None else routing.num_experts
    counts = [each for each in range(1, min(size, most) + 1) if size % each == 0]
    if expert_groups not in counts:
        cause = f"it has {most} experts and --tensor-parallel-size is {size}"
        raise UnsupportedModelError(
            f"--expert-parallel-size is {expert_groups}, but "
            f"{cause if routing else 'it has no experts that the engine can place'}; "
            f"the sizes that fit are {_listed(counts)}"
        )


def _fits(config: ModelConfig, size: int) -> bool:
    kv_heads = config.num_kv_heads
    least_share = GROUP_SIZE if config.weight_format == "mxfp4" else 1
    return (
        config.num_attention_heads % size == 0
        and (kv_heads % size == 0 or size % kv_heads == 0)
        and config.narrowest_mlp >= size * least_share
        and ceil_div(config.vocab_size, size) * (size - 1) < config.vocab_size
    )


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
