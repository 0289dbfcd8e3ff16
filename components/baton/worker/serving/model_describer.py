"""Tells a gateway about the model. A gateway may run on a host that has none of its files."""

import asyncio
import hashlib
import zlib
from pathlib import Path
from typing import Any

import msgspec
from dynamo.llm.exceptions import InvalidArgument
from dynamo.runtime import Context

from baton.contract import EngineInfo
from baton.pretrained.tokenizer import adds_special_tokens, load_tokenizer, special_tokens
from baton.runtime import gateway_link
from baton.runtime.gateway_link import ModelInfo, PackedTokenizer
from baton.settings.worker import WorkerSettings
from baton.worker.model_files import ModelFiles
from baton.worker.serving.dynamo_request import DynamoRequest, has_annotation

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


class ModelDescriber:
    def __init__(self, info: ModelInfo, engine: EngineInfo, tokenizer_folder: Path) -> None:
        self._info = msgspec.structs.replace(
            info,
            max_seq_len=engine.max_seq_len,
            vocab_size=engine.vocab_size,
            takes_images=engine.takes_images,
        )
        self._folder = tokenizer_folder

    async def engine_data(self, body: DynamoRequest) -> dict[str, Any] | None:
        """What a route check asks for, if anything."""
        described: msgspec.Struct
        if has_annotation(body, gateway_link.MODEL_INFO):
            described = self._info
        elif has_annotation(body, gateway_link.TOKENIZER) and self._info.tokenizer_digest:
            described = PackedTokenizer(
                self._info.tokenizer_digest, await asyncio.to_thread(self._packed_tokenizer)
            )
        else:
            return None
        return dict(msgspec.to_builtins(described))

    def check_tokenizer(self, context: Context) -> None:
        """Another model may have come to be served under the name that the gateway knew."""
        digest = context.metadata.get(gateway_link.TOKENIZER_DIGEST)
        if digest is not None and digest != str(self._info.tokenizer_digest):
            raise InvalidArgument(gateway_link.OTHER_TOKENIZER_MESSAGE)

    def _packed_tokenizer(self) -> bytes:
        return zlib.compress(load_tokenizer(self._folder).to_str().encode(), level=1)


def model_info(files: ModelFiles, settings: WorkerSettings) -> ModelInfo:
    """All but what only the started engine knows."""
    tags = settings.dyn_structural_tag or {}
    tells_calls_apart = tags.get("allow_tool_calls_with_structured_output")
    return ModelInfo(
        tokenizer_digest=_digest(files.tokenizer_folder) if files.tokenizer else None,
        adds_special_tokens=files.tokenizer is not None and adds_special_tokens(files.tokenizer),
        tool_problem=files.parsers.tool_problem,
        takes_json_for_calls=bool(files.parsers.tool_call) and not tells_calls_apart,
        templates=files.templates_in_use,
        special_tokens=special_tokens(files.tokenizer_folder),
    )


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.exists, (folder / name for name in _TOKENIZER_FILES)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
