"""Builds an engine's image side. Only a multimodal engine imports it, which takes seconds."""

import logging
from functools import partial
from typing import Any

from transformers import AutoConfig

from baton.contract import Emit, EngineInfo, Layout
from baton.contract.limits import LANGUAGE_ROLES
from baton.engines.builtin.executor.device import choose_device, choose_dtype, describe
from baton.engines.builtin.models.loader import model_files, open_checkpoint, tokenizer_files
from baton.engines.builtin.models.registry import read_config, require_vision_tower
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.vision.cache import EmbeddingCache
from baton.engines.builtin.vision.embedder import Embedder
from baton.engines.builtin.vision.encoder import EncoderEngine
from baton.engines.builtin.vision.image_inputs import ImageInputs
from baton.engines.builtin.vision.processor import ImageProcessor
from baton.engines.builtin.vision.results import Post
from baton.engines.builtin.vision.service import ImageService
from baton.engines.builtin.vision.tower import Tower

logger = logging.getLogger(__name__)

_NO_LANGUAGE_MODEL = "an encode worker loads no language model"


class Vision:
    """The processor and the tower, loaded and not yet serving."""

    def __init__(self, options: BuiltinOptions) -> None:
        self._options = options
        folder, device = model_files(options), choose_device(options.device)
        self.language = read_config(folder, options.model, options.max_seq_len)
        require_vision_tower(self.language, options.model)
        config: Any = AutoConfig.from_pretrained(folder)
        self._processor = ImageProcessor(
            folder, tokenizer_files(options), config, options.mm_processor_kwargs
        )
        self._sample = self._processor.sample()
        dtype = choose_dtype(options.dtype, self.language.checkpoint_dtype, device)
        self.tower = Tower(config, open_checkpoint(options, device, dtype, "tower"))

    def warm_up(self) -> None:
        self.tower.warm_up(self._sample.pixels)

    def serve(self, post: Post, *, has_nixl: bool) -> ImageService:
        options = self._options
        cache = EmbeddingCache(options.embedding_cache_bytes)
        service = ImageService(Embedder(self._processor, self.tower, cache), post)
        if has_nixl:
            service.connect(options.lease_seconds, options.transfer_timeout_seconds)
        return service

    def image_inputs(self, info: EngineInfo, post: Post, *, has_nixl: bool) -> ImageInputs:
        """Serve the language engine that `info` describes."""
        return ImageInputs(info, self.serve(post, has_nixl=has_nixl))


def build_encoder(options: BuiltinOptions, emit: Emit) -> EncoderEngine:
    vision = Vision(options)
    vision.warm_up()
    tower, language = vision.tower, vision.language
    dtype = str(tower.dtype).removeprefix("torch.")
    info = EngineInfo(
        layout=Layout("builtin", f"tower-{tower.fingerprint}", dtype, options.block_size),
        device=describe(tower.device),
        vocab_size=language.vocab_size,
        max_seq_len=language.max_model_len,
        max_batch_size=1,
        max_num_tokens=language.max_model_len,
        takes_images=True,
        role_refusals=dict.fromkeys(LANGUAGE_ROLES, _NO_LANGUAGE_MODEL),
    )
    logger.info("Built-in encoder on %s in %s", info.device, dtype)
    return EncoderEngine(info, partial(vision.serve, has_nixl=True), emit)
