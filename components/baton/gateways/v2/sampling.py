"""TensorRT-LLM's sampling conventions, in the fields of /v1/completions."""

import math

from baton.gateways.refusal import RefusalError


def sampling_fields(
    temperature: float | None, top_k: int | None, top_p: float | None
) -> dict[str, float]:
    """Zero means unset for `top_k` and `top_p`, and with nothing set the answer is greedy."""
    for name, value in (("temperature", temperature), ("top_p", top_p)):
        if value is not None and not math.isfinite(value):
            raise RefusalError(400, f"{name} is {value}; it must be a finite number")
    fields: dict[str, float] = {}
    if top_k:
        fields["top_k"] = top_k
    if top_p is not None and top_p > 0:
        fields["top_p"] = top_p
    if temperature is None:
        temperature = 1 if fields else 0
    return fields | {"temperature": temperature}
