"""The first requests of a loaded engine, made before any watchdog looks at it."""

import logging
from typing import Any

from baton.contract import Request, Sampling, StartError
from baton.engines.trtllm.cache_salts import PROBE_SALT
from baton.engines.trtllm.iteration_stats import Stats
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.sampling import sampling_keywords

logger = logging.getLogger(__name__)

_STATS_SECONDS = 5
_STATS_TRIES = 3


def warm_up(library: Library, llm: Any) -> list[Stats]:
    """Prove that the engine answers, and return its statistics, which begin with a request."""
    try:
        _generate(library, llm, Sampling(temperature=0))
        try:
            # The first draw can compile the sampler's kernels, which takes well over a minute.
            _generate(library, llm, Sampling(top_k=2, top_p=0.5))
        except (library.RequestError, ValueError) as error:  # some speculative modes are greedy
            logger.warning("TensorRT-LLM refused to sample at a temperature above 0: %s", error)
    except (ValueError, RuntimeError) as error:
        raise StartError(f"TensorRT-LLM loaded, but failed its first request: {error}") from None
    return _first_stats(llm) if llm.args.enable_iter_perf_stats else []


def _generate(library: Library, llm: Any, sampling: Sampling) -> None:
    request = Request("", (1,), sampling)
    params = library.SamplingParams(max_tokens=1, **sampling_keywords(request, choice=0))
    llm.generate_async(list(request.prompt), params, cache_salt=PROBE_SALT).result()


def _first_stats(llm: Any) -> list[Stats]:
    for _ in range(_STATS_TRIES):
        try:
            return list(llm.get_stats(timeout=_STATS_SECONDS))
        except Exception as error:  # its RPC errors share no base with the others
            logger.warning("TensorRT-LLM gave no statistics: %s", error)
    return []
