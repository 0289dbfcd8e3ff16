"""Matrix products by oneDNN, which picks their order of addition by the number of rows."""

import functools
import logging
import os

import torch
from torch.nn import functional

logger = logging.getLogger(__name__)

_TYPICAL_ROWS = 16  # oneDNN picks the packed layout for this many; any number works with it


class OneDnnLinear:
    """The weight is packed once, which is several times faster."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        self._packed = packing_works(weight.dtype)
        self._weight = _pack(weight) if self._packed else weight
        self._bias = bias

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if self._packed:
            return _packed_product(rows, self._weight, self._bias)
        return functional.linear(rows, self._weight, self._bias)


@functools.cache
def packing_works(dtype: torch.dtype) -> bool:
    """The operators are private to PyTorch and depend on the processor, so try them once."""
    # Both caches keep code for each number of rows, up to 3 MB an entry, 1,024 by default.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "48")
    weight = torch.linspace(-1, 1, 64 * 48).view(64, 48).to(dtype)
    rows = torch.linspace(0, 1, 3 * 48).view(3, 48).to(dtype)
    try:
        product = _packed_product(rows, _pack(weight), None)
        works = torch.allclose(product, functional.linear(rows, weight), rtol=0.02, atol=0.02)
    except (AttributeError, RuntimeError):
        works = False
    if not works:
        logger.info("oneDNN cannot pack %s weights here; using plain matrix products", dtype)
    return works


def _pack(weight: torch.Tensor) -> torch.Tensor:
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return packed


def _packed_product(
    rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        rows, packed, bias, "none", [], ""
    )
    return product
