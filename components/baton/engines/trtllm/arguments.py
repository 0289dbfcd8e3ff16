"""From the requested engine arguments to those that the installed release can serve with."""

import copy
import logging
import typing
from collections.abc import Iterator
from typing import Any

from baton.contract import StartError
from baton.engines.trtllm import rules
from baton.engines.trtllm.library import Library
from baton.engines.trtllm.options import TrtllmOptions

logger = logging.getLogger(__name__)


def check_arguments(options: TrtllmOptions) -> None:
    if problem := next(rules.problems(options), None):
        raise StartError(problem)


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
    for notice in rules.adjust(args, has_processors=bool(options.logits_processors)):
        logger.warning("%s", notice)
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
            # Which of several kinds a section is, only TensorRT-LLM can tell.
            if len(kinds) == 1 and hasattr(kinds[0], "model_fields"):
                yield from _drop_unknown(value, kinds[0], f"{prefix}{key}.")
