"""The blocking side of an `LLM`: it loads the model, checks prompts and waits for answers."""

import contextlib
import functools
import gc
import logging
import sys
from collections.abc import Callable, Generator, Mapping
from typing import Any

from msgspec.structs import replace
from tqdm.auto import tqdm

from baton.api.arguments import resolve_keywords
from baton.api.async_engine import Prompt, open_engine
from baton.api.options import CallOptions, Options, parse_options
from baton.api.prompt_encoder import PromptEncoder
from baton.contract.limits import refusal
from baton.errors import BatonError
from baton.pretrained.tokenizer import with_tokenizer_json
from baton.runtime.blocking_portal import BlockingPortal
from baton.worker.model_files import model_and_tokenizer, sampling_defaults

logger = logging.getLogger(__name__)

_LONG_LIST = 16


class SyncEngine:
    def __init__(self, keywords: Mapping[str, Any]) -> None:
        worker = resolve_keywords(keywords)
        for notice in worker.notices:
            logger.warning("%s", notice)
        logger.info("Using the %s engine: %s", worker.engine, worker.engine_reason)
        # These can fail in a moment, so they come before an engine that may load for minutes.
        settings = worker.settings
        files, tokenizer = model_and_tokenizer(settings)
        tokenizer = with_tokenizer_json(tokenizer)
        self.encoder = PromptEncoder(files, tokenizer, settings.custom_jinja_template)
        self._defaults = sampling_defaults(files)
        self._host = BlockingPortal(open_engine(worker, self.encoder.tokenizer), "LLM")
        self._async_engine = self._host.resource

    def read_options(
        self, length: object, temperature: object, top_k: object, top_p: object, more: Options
    ) -> CallOptions:
        named = {"max_length": length, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        return parse_options({**named, **more}, self._defaults, self.encoder.eos_ids)

    def validated(self, options: CallOptions, prompt: Prompt) -> Prompt:
        request = replace(options.request, prompt=prompt)
        if problem := refusal(request, self._async_engine.client.info):
            raise BatonError(problem)
        return prompt

    def stream(self, options: CallOptions, prompt: Prompt) -> Generator[str, None, None]:
        return self._host.iterate(functools.partial(self._async_engine.generate, options, prompt))

    def close(self) -> None:
        self._host.close()
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def generate_all(
        self,
        options: CallOptions,
        given: list[Any],
        encode: Callable[[Any], Prompt],
        progress: bool | None,
    ) -> list[str]:
        """Every prompt is checked first, so that a bad one at the end wastes no work."""
        prompts: list[Prompt] = []
        try:
            for item in given:
                prompts.append(self.validated(options, encode(item)))
        except BatonError as error:
            place = f"at index {len(prompts)}: " if len(given) > 1 else ""
            raise BatonError(f"{place}{error}") from None
        shows_bar = len(prompts) > _LONG_LIST if progress is None else progress
        work = functools.partial(self._async_engine.generate_all, options, prompts)
        with contextlib.closing(self._host.iterate(work)) as done:
            bar = tqdm(done, total=len(prompts), unit="prompt", disable=not shows_bar)
            return [text for _, text in sorted(bar)]
