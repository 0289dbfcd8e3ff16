"""A group of ranks on `torch.distributed`: NCCL between GPUs, and otherwise gloo."""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from baton.contract import StartError
from baton.engines.builtin.ranks.group import RankGroup

# Up to here one exchange is quicker than two, although it moves more. Both give the same bits.
MAX_GATHERED_BYTES = 2**22
# A rank may load for long while others wait. One that has died or frozen is found by other means.
_TIMEOUT = timedelta(days=1)
# PyTorch 2.13 has a new name for it.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


@dataclass(frozen=True)
class Collectives(RankGroup):
    exact: bool = True
    through_host: bool = False  # for GPU tensors on gloo

    @property
    def waits_for_device(self) -> bool:
        return self.through_host

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """An all-reduce would add in an order that follows the tensor's size."""
        if not self.exact:
            return self.sum_in_any_order(tensor)
        if tensor.nbytes * self.size <= MAX_GATHERED_BYTES or tensor.numel() % self.size:
            return _sum_in_order(self.gather(tensor))
        # Each rank adds up one piece for all, which moves as much as an all-reduce does.
        pieces = self._staged(tensor).view(self.size, -1)
        received = torch.empty_like(pieces)
        distributed.all_to_all_single(received, pieces)
        return self.gather(_sum_in_order(received.to(tensor.device))).view(tensor.shape)

    def sum_in_any_order(self, tensor: torch.Tensor) -> torch.Tensor:
        distributed.all_reduce(staged := self._staged(tensor))
        return staged.to(tensor.device)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        staged = self._staged(tensor).view(-1)
        gathered = staged.new_empty(self.size * len(staged))
        _all_gather(gathered, staged)
        return gathered.view(self.size, *tensor.shape).to(tensor.device)

    def broadcast(self, tensor: torch.Tensor) -> None:
        distributed.broadcast(staged := self._staged(tensor), src=0)
        if staged is not tensor:
            tensor.copy_(staged)

    def _staged(self, tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.cpu() if self.through_host else tensor).contiguous()


def join(
    store: Path, rank: int, size: int, device: torch.device, exact: bool, shares_device: bool
) -> Collectives:
    """Return once every rank has called this with the same file. A process can do so only once.

    NCCL refuses ranks that share a GPU, so those take gloo.
    """
    if distributed.is_initialized():
        raise StartError("an engine with several ranks needs a process of its own")
    # Neither library asks who connects, and all ranks are on this machine.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    has_nccl = device.type == "cuda" and not shares_device
    try:
        distributed.init_process_group(
            "nccl" if has_nccl else "gloo",
            store=distributed.FileStore(str(store), size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=size,
            timeout=_TIMEOUT,
            device_id=device if has_nccl else None,
        )
        group = Collectives(rank, size, exact, through_host=device.type == "cuda" and not has_nccl)
        group.sum_in_any_order(torch.zeros(1, device=device)).item()
    except RuntimeError as error:
        raise StartError(f"the ranks cannot reach each other: {error}") from None
    return group


def _sum_in_order(parts: torch.Tensor) -> torch.Tensor:
    """Along the first dimension, in float32."""
    if parts.is_cuda:
        from baton.engines.builtin.kernels.ordered_sum import ordered_sum  # imports Triton

        return ordered_sum(parts)
    total = parts[0].float()
    for part in parts[1:]:
        total += part
    return total.to(parts.dtype)
