"""The limits and the layout that a loaded engine announces."""

from typing import Any

from baton.contract import EngineInfo, Layout, StartError
from baton.errors import BatonError
from baton.runtime.hub import model_folder, read_model_json

_DEFAULT_BATCH_SIZE = 2048
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def read_model_config(engine_args: dict[str, Any]) -> dict[str, Any]:
    """The language model's config.json: `LLM` publishes neither its vocabulary nor its context."""
    model = engine_args["model"]
    try:
        folder = model_folder(model, engine_args.get("revision"), weights=False)
        config = read_model_json(folder / "config.json")
    except BatonError as error:
        raise StartError(str(error)) from None
    for overrides in (config, engine_args.get("model_kwargs") or {}):
        config = config | overrides | (overrides.get("text_config") or {})
    if "vocab_size" not in config:
        raise StartError(f"config.json of the model {model!r} has no vocab_size")
    if not engine_args.get("max_seq_len") and _context_length(config) is None:
        raise StartError(f"the model {model!r} states no context length; pass --max-seq-len")
    return config


def engine_info(
    args: Any, config: dict[str, Any], pool: dict[str, int], version: str
) -> EngineInfo:
    """`args` is `LLM.args`. `pool` has maxNumBlocks and tokensPerBlock if the engine told them."""
    block_size = pool.get("tokensPerBlock") or args.kv_cache_config.tokens_per_block
    num_blocks = pool.get("maxNumBlocks") or None
    # Replicas must announce the same context, so it ignores the pool, whose size varies.
    max_seq_len = args.max_seq_len or _context_length(config) or 0
    max_num_tokens = args.max_num_tokens or max_seq_len
    return EngineInfo(
        layout=_layout(args, config, block_size, version),
        device="cuda",
        vocab_size=config["vocab_size"],
        max_seq_len=max_seq_len,
        max_batch_size=args.max_batch_size or _DEFAULT_BATCH_SIZE,
        max_num_tokens=max_num_tokens,
        num_blocks=num_blocks,
        data_parallel_size=args.tensor_parallel_size if args.enable_attention_dp else 1,
        prefills_whole_context=args.enable_chunked_prefill or max_num_tokens >= max_seq_len - 1,
    )


def longest_sequence(info: EngineInfo) -> int:
    """The engine lowers its own context to the size of its pool, and cuts answers off there."""
    if info.num_blocks is None:
        return info.max_seq_len
    return min(info.max_seq_len, info.num_blocks * info.layout.block_size)


def _layout(args: Any, config: dict[str, Any], block_size: int, version: str) -> Layout:
    """Parallel sizes are left out: TensorRT-LLM converts between them as it transfers."""
    dtype = args.dtype
    if dtype == "auto":
        dtype = config.get("dtype") or config.get("torch_dtype") or dtype
    heads = config.get("num_attention_heads") or 0
    head_dim = config.get("head_dim") or 0
    if heads and not head_dim:
        head_dim = config.get("hidden_size", 0) // heads
    return Layout(
        engine=f"TensorRT-LLM {version} over {_transport(args.cache_transceiver_config)}",
        model=f"{args.model}@{args.revision}" if args.revision else str(args.model),
        dtype=dtype if args.kv_cache_config.dtype == "auto" else args.kv_cache_config.dtype,
        block_size=block_size,
        layers=config.get("num_hidden_layers") or 0,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
    )


def _transport(transceiver: Any) -> str:
    """Each engine picks its transceiver alone, and two different ones wait for each other."""
    if transceiver is None or transceiver.backend is None:
        return "no transceiver"
    backend = "NIXL" if transceiver.backend == "DEFAULT" else transceiver.backend
    runtime = getattr(transceiver, "transceiver_runtime", None) or "CPP"
    if runtime == "auto" and (backend != "NIXL" or transceiver.kv_transfer_timeout_ms is None):
        runtime = "CPP"
    return f"{backend} ({runtime})"


def _context_length(config: dict[str, Any]) -> int | None:
    return next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
