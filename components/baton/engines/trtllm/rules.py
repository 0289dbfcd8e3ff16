"""What the adapter needs of the engine's arguments on any release. A dry run applies these too."""

from collections.abc import Iterator
from typing import Any

from baton.engines.trtllm.options import TrtllmOptions


def problems(options: TrtllmOptions) -> Iterator[str]:
    """What would load for minutes and then fail every request."""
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


def adjust(args: dict[str, Any], *, has_processors: bool) -> list[str]:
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
    if has_processors and not args.get("disable_overlap_scheduler"):
        args["disable_overlap_scheduler"] = True
        notices.append(
            "The overlap scheduler is off: it hides the last token from logits processors"
        )
    return notices
