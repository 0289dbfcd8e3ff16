"""The blocking side of an `LLM`: it loads the model, checks prompts and waits for answers."""

import contextlib
import functools
import gc
import logging
import sys
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any

from msgspec.structs import replace
from tqdm.auto import tqdm

from baton.api.arguments import in_keywords, resolve_keywords
from baton.api.async_engine import Answer, Item, Prompt, open_engine
from baton.api.options import CallOptions, Options, parse_options
from baton.api.prompt_encoder import PromptEncoder
from baton.api.samples import Sample, choice_count, with_logprobs
from baton.api.scoring import scoring_request
from baton.api.weight_sources import weights_folder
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
        return self._host.iterate(functools.partial(self._async_engine.stream, options, prompt))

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
        answer = functools.partial(self._async_engine.text, options)
        return self._answer_all(
            given, lambda item: self.validated(options, encode(item)), answer, progress
        )

    def sample_all(
        self,
        options: CallOptions,
        n: object,
        logprobs: object,
        given: list[Any],
        progress: bool | None,
    ) -> list[list[Sample]]:
        options, count = with_logprobs(options, logprobs), choice_count(n)
        answer = functools.partial(self._async_engine.samples, options, count)
        return self._answer_all(
            given, lambda item: self.validated(options, self.encoder.encode(item)), answer, progress
        )

    def score_all(self, given: list[Any], progress: bool | None) -> list[list[float]]:
        prepare = functools.partial(scoring_request, info=self._async_engine.client.info)
        return self._answer_all(given, prepare, self._async_engine.scores, progress)

    def update_weights(self, source: object) -> None:
        if problem := self._async_engine.client.info.update_refusal:
            raise BatonError(f"update_weights: {problem}")
        with weights_folder(source) as folder:
            work = functools.partial(self._async_engine.update_weights, str(folder))
            (updated,) = self._host.iterate(work)
        if updated.refusal is not None:
            raise BatonError(f"update_weights: {in_keywords(updated.refusal)}")

    def _answer_all(
        self,
        given: list[Any],
        prepare: Callable[[Any], Item],
        answer: Callable[[Item], Awaitable[Answer]],
        progress: bool | None,
    ) -> list[Answer]:
        """Every item is checked first, so that a bad one at the end wastes no work."""
        items: list[Item] = []
        try:
            for each in given:
                items.append(prepare(each))
        except BatonError as error:
            place = f"at index {len(items)}: " if len(given) > 1 else ""
            raise BatonError(f"{place}{error}") from None
        shows_bar = len(items) > _LONG_LIST if progress is None else progress
        work = functools.partial(self._async_engine.answer_all, answer, items)
        with contextlib.closing(self._host.iterate(work)) as done:
            bar = tqdm(done, total=len(items), unit="prompt", disable=not shows_bar)
            return [result for _, result in sorted(bar)]
