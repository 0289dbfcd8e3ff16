"""The attention functions that a model of `transformers` is given.

A first pass learns each layer's shape and mask. In every later one, the layers use the paged cache.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from baton.engines.builtin.layers.attention import Attention, AttentionContext
from baton.engines.builtin.models.unsupported import UnsupportedModelError

# Only the first has a mask function, so no mask is built in a step.
SURVEY, PAGED = "baton_survey", "baton_paged"

# Not every model passes its keyword arguments down to the attention function.
_current: ContextVar["Survey | Step"] = ContextVar("attention")


class _Mask(NamedTuple):
    window: int | None


class Survey:
    def __init__(self, max_model_len: int) -> None:
        self.layers: list[Attention] = []
        self._max_len = max_model_len

    def mask(self, is_visible: Callable[..., torch.Tensor], device: torch.device) -> _Mask:
        """Some models give their window only to the mask, so it is read from there."""
        keys, zero = torch.arange(self._max_len, device=device), torch.tensor(0, device=device)
        window = int(is_visible(zero, zero, keys[-1], keys).sum())
        for query in (keys[0], keys[len(keys) // 2], keys[-2], keys[-1]):
            expected = (keys <= query) & (keys > query - window)
            if not torch.equal(is_visible(zero, zero, query, keys), expected):
                raise UnsupportedModelError("its attention is neither causal nor a sliding window")
        return _Mask(window if window < self._max_len else None)

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, options: dict[str, Any]
    ) -> torch.Tensor:
        if not isinstance(mask, _Mask):
            raise UnsupportedModelError("it builds an attention mask of its own")
        (_, num_heads, _, head_size), num_kv_heads = q.shape, k.shape[1]
        first = self.layers[0] if self.layers else None
        is_alike = first is None or (first.num_kv_heads, first.head_size) == k.shape[1::2]
        if not is_alike or k.shape != v.shape:
            raise UnsupportedModelError("its keys and values are not all of one size")
        sinks = options.get("s_aux")
        layer = Attention(
            len(self.layers),
            num_heads,
            num_kv_heads,
            head_size,
            float(options.get("scaling") or head_size**-0.5),
            window=mask.window,
            soft_cap=options.get("softcap"),
            sinks=None if sinks is None else sinks.detach().flatten(),
        )
        self.layers.append(layer)
        return torch.zeros_like(q).transpose(1, 2).contiguous()


class Step:
    def __init__(
        self, layers: list[Attention], context: AttentionContext, has_fp8_cache: bool
    ) -> None:
        self._layers = iter(layers)
        self._has_fp8_cache = has_fp8_cache
        self._context = context

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, options: dict[str, Any]
    ) -> torch.Tensor:
        """From `[1, head, token, dim]` to `[1, token, head, dim]`."""
        layer = next(self._layers)
        q, k, v = (each[0].transpose(0, 1).flatten(1).contiguous() for each in (q, k, v))
        if self._has_fp8_cache:  # the queries are then changed, and a model may use them again
            q = q.clone()
        return layer(q, k, v, self._context).view(1, -1, layer.num_heads, layer.head_size)


@contextlib.contextmanager
def attending(handler: Survey | Step) -> Iterator[None]:
    token = _current.set(handler)
    try:
        yield
    finally:
        _current.reset(token)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    return _current.get().attend(query, key, value, attention_mask, options), None


def _survey_mask(*, mask_function: Callable[..., torch.Tensor], **options: Any) -> _Mask:
    survey = _current.get()
    assert isinstance(survey, Survey)
    return survey.mask(mask_function, options["attention_mask"].device)


AttentionInterface.register(SURVEY, _attend)
AttentionInterface.register(PAGED, _attend)
AttentionMaskInterface.register(SURVEY, _survey_mask)
