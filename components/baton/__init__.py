"""Baton serves a language model with prefill and decode on separate workers."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["LLM", "BatonError", "Sample", "serve"]

if TYPE_CHECKING:
    from baton.api.llm import LLM
    from baton.api.samples import Sample
    from baton.api.serving import serve
    from baton.errors import BatonError
else:
    # Every process of a graph imports this package, and none of them needs these.
    _HOMES = {
        "LLM": "api.llm",
        "Sample": "api.samples",
        "serve": "api.serving",
        "BatonError": "errors",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'baton' has no attribute {name!r}")
        return getattr(importlib.import_module(f"baton.{_HOMES[name]}"), name)

    def __dir__():
        return sorted([*globals(), *__all__])
