"""From the requested engine arguments to those that the installed release can serve with.

A dry run applies `argument_problems` and `adjust_arguments` too, since they hold on any release.
"""

import copy
import logging
import typing
from collections.abc import Iterator
from typing import Any

from baton.contract import StartError
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.options import TrtllmOptions

logger = logging.getLogger(__name__)


def argument_problems(options: TrtllmOptions) -> Iterator[str]:
    """Arguments with which the engine would load for minutes and then fail every request."""
    args = options.engine_args
    transceiver = args.get("cache_transceiver_config") or {}
    if options.role in ("prefill", "decode") and not transceiver.get("backend"):
        yield f"a {options.role} worker needs cache_transceiver_config.backend; set it to NIXL"
    if args.get("guided_decoding_backend") and args.get("skip_tokenizer_init"):
        yield "guided_decoding_backend needs the tokenizer; remove skip_tokenizer_init"
    if options.multimodal and args.get("skip_tokenizer_init"):
        yield "images need the tokenizer; remove skip_tokenizer_init"
    if options.logits_processors and args.get("speculative_config"):
        yield "a logits processor cannot steer drafted tokens; remove it or speculative_config"


def adjust_arguments(args: dict[str, Any], *, has_processors: bool) -> list[str]:
    """Change `args` in place, and return a notice for each change."""
    notices = []
    if (args.get("max_beam_width") or 1) > 1:
        args["max_beam_width"] = 1
        notices.append(
            "max_beam_width is set to 1: Dynamo's frontend lets no request ask for beam search, "
            "and a wider engine would admit nothing else"
        )
    if (args.get("kv_cache_config") or {}).pop("kv_events_config", None):
        notices.append("kv_cache_config.kv_events_config is left out: the worker publishes events")
    speculation = args.get("speculative_config")
    has_ngrams = isinstance(speculation, dict) and speculation.get("decoding_type") == "NGram"
    if (has_processors or has_ngrams) and not args.get("disable_overlap_scheduler"):
        args["disable_overlap_scheduler"] = True
        reader = "logits processors" if has_processors else "the n-gram drafter"
        notices.append(f"The overlap scheduler is off: it hides the last token from {reader}")
    return notices


def adapt_arguments(options: TrtllmOptions, library: Library) -> dict[str, Any]:
    """The keywords for `LLM(...)`. Every change is logged."""
    args = copy.deepcopy(options.engine_args)
    if args.get("model_kwargs") and "model_kwargs" not in library.TorchLlmArgs.model_fields:
        raise StartError(
            f"TensorRT-LLM {library.version} has no model_kwargs, and would load another model "
            "than the one asked for; remove it or upgrade TensorRT-LLM"
        )
    if dropped := list(_drop_unknown(args, library.TorchLlmArgs)):
        logger.warning(
            "TensorRT-LLM %s lacks these engine arguments, so they are left out: %s",
            library.version,
            ", ".join(dropped),
        )
    for notice in adjust_arguments(args, has_processors=bool(options.logits_processors)):
        logger.warning("%s", notice)
    if library.decoding_config_from_dict and args.get("speculative_config"):
        try:
            args["speculative_config"] = library.decoding_config_from_dict(
                args["speculative_config"]
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise StartError(f"TensorRT-LLM refuses speculative_config: {error}") from None
    return args


def _drop_unknown(section: dict[str, Any], model: Any, prefix: str = "") -> Iterator[str]:
    """Remove the keys that the pydantic `model` lacks, at any depth, and name them."""
    for key, value in list(section.items()):
        if key not in model.model_fields:
            del section[key]
            yield prefix + key
        elif isinstance(value, dict):
            annotation = model.model_fields[key].annotation
            kinds = [k for k in typing.get_args(annotation) or [annotation] if k is not type(None)]
            # A section with several possible types is left alone: TensorRT-LLM picks the type.
            if len(kinds) == 1 and hasattr(kinds[0], "model_fields"):
                yield from _drop_unknown(value, kinds[0], f"{prefix}{key}.")
