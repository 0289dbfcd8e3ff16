"""The names under which /v2 offers the served model."""

import asyncio

from baton.gateways.frontend_client import FrontendClient
from baton.gateways.refusal import RefusalError
from baton.gateways.retries.retrier import Retrier

VERSION = "1"
_TRITON_NAMES = ("ensemble", "tensorrt_llm_bls", "tensorrt_llm")
_LISTING_SECONDS = 5


class ModelNames:
    def __init__(self, frontends: FrontendClient, retrier: Retrier) -> None:
        self._frontends = frontends
        self._retrier = retrier
        self._served: list[str] = []

    async def served(self) -> list[str]:
        """What a frontend lists now. Raises if that is nothing."""
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                self._served = await self._frontends.models()
        except TimeoutError:
            raise RefusalError(503, "the frontend does not answer") from None
        if not self._served:
            raise RefusalError(503, "no model is ready")
        return self._served

    async def names(self) -> list[str]:
        return list(_by_name(await self.served()))

    async def resolve_waiting(self, name: str, *, fresh: bool = False) -> str:
        """As `resolve`, for a request that runs the model and so waits for a worker."""
        if fresh or name not in _by_name(self._served):
            await self._retrier.served_models()
        return await self.resolve(name, fresh=fresh)

    async def resolve(self, name: str, *, fresh: bool = False) -> str:
        """The served model that goes by this name. Unless `fresh`, the last listing will do."""
        known = _by_name(self._served)
        if fresh or name not in known:
            known = _by_name(await self.served())
        if name not in known:
            raise RefusalError(
                404, f"Request for unknown model: {name!a} is not found; use {', '.join(known)}"
            )
        return known[name]


def _by_name(served: list[str]) -> dict[str, str]:
    """With several models, Triton's usual names would be ambiguous, so they are not offered."""
    aliases = dict.fromkeys(_TRITON_NAMES, served[0]) if len(served) == 1 else {}
    return {name: name for name in served} | aliases
