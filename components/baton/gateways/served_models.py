"""What the workers say of each model, and its tokenizer. Both come through a frontend."""

import asyncio
import functools
import math
import zlib
from typing import TYPE_CHECKING, Any

import msgspec

from baton.gateways.refusal import RefusalError
from baton.gateways.retries.retrier import Retrier
from baton.gateways.routes import CHAT, COMPLETIONS
from baton.gateways.shared_call import SharedCall
from baton.runtime import gateway_link
from baton.runtime.gateway_link import ModelInfo, PackedTokenizer
from baton.runtime.route_check import ROUTE_CHECK

if TYPE_CHECKING:
    from tokenizers import Tokenizer

NEEDS_NVEXT = (
    "a frontend whose `nvext` extensions are enabled, and workers of the gateway's release"
)

_KEPT_SECONDS = 300  # a change of tokenizer is noticed at once, by the workers
_CHECKED_SECONDS = 1
_ANY_PROMPT: dict[str, dict[str, object]] = {
    COMPLETIONS: {"prompt": [0]},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}]},
}


class ServedModel:
    def __init__(self, name: str, retrier: Retrier) -> None:
        self.name = name
        self.info = SharedCall(self._fetch_info, _KEPT_SECONDS)  # None if the workers do not say
        self._retrier = retrier
        self._tokenizer: tuple[str, SharedCall[Tokenizer]] | None = None

    async def fresh_info(self) -> ModelInfo | None:
        """For a decision that no worker will check. The workers may have been replaced."""
        self.info.expire_if_older(_CHECKED_SECONDS)
        return await self.info()

    async def tokenizer(self, purpose: str) -> "Tokenizer":
        """It is fetched on first use, since most requests to most models need none."""
        if (info := await self.info()) is None:
            raise RefusalError(400, f"{purpose} needs {NEEDS_NVEXT}")
        if (digest := info.tokenizer_digest) is None:
            raise RefusalError(400, f"{purpose} needs a model with a tokenizer.json")
        if self._tokenizer is None or self._tokenizer[0] != digest:
            fetch = functools.partial(self._fetch_tokenizer, digest)
            self._tokenizer = digest, SharedCall(fetch, math.inf)
        return await self._tokenizer[1]()

    async def _fetch_info(self) -> ModelInfo | None:
        data = await self._ask(gateway_link.MODEL_INFO)
        return msgspec.convert(data, ModelInfo) if data else None

    async def _fetch_tokenizer(self, digest: str) -> "Tokenizer":
        data = await self._ask(gateway_link.TOKENIZER)
        if not data or data["digest"] != digest:
            raise RefusalError(400, gateway_link.OTHER_TOKENIZER_MESSAGE)
        return await asyncio.to_thread(_unpack, data)

    async def _ask(self, annotation: str) -> Any:
        nvext = {"annotations": [ROUTE_CHECK, annotation], "extra_fields": ["engine_data"]}
        body = {"model": self.name, "max_tokens": 1, "nvext": nvext}
        try:
            reply = await self._retrier.post(COMPLETIONS, body | _ANY_PROMPT[COMPLETIONS])
        except RefusalError as refusal:
            if refusal.status != 404 or refusal.code:
                raise
            reply = await self._retrier.post(CHAT, body | _ANY_PROMPT[CHAT])  # it may only chat
        return (msgspec.json.decode(reply).get("nvext") or {}).get("engine_data")


class ServedModels:
    def __init__(self, retrier: Retrier) -> None:
        self._retrier = retrier
        self._models: dict[str, ServedModel] = {}

    async def get(self, name: str) -> tuple[ServedModel, ModelInfo | None]:
        if (model := self._models.get(name)) is None:
            model = self._models[name] = ServedModel(name, self._retrier)
        try:
            return model, await model.info()
        except BaseException:  # a client may name anything
            self.forget(name)
            raise

    def forget(self, name: str) -> None:
        self._models.pop(name, None)


def _unpack(data: object) -> "Tokenizer":
    from tokenizers import Tokenizer

    packed = msgspec.convert(data, PackedTokenizer).packed
    tokenizer: Tokenizer = Tokenizer.from_buffer(zlib.decompress(packed))
    return tokenizer
