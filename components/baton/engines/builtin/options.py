"""The built-in engine's options. Importing this does not import torch."""

from typing import Any, Literal

import msgspec


class BuiltinOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`EngineSpec.options` for the factory `baton.engines.builtin.factory:create`."""

    model: str  # a Hugging Face name or a folder
    revision: str | None = None
    tokenizer: str | None = None  # only structured output needs it; None is the model's own
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    tensor_parallel_size: int = 1  # on GPUs, the ranks take `device` and those that follow it
    expert_parallel_size: int = 1
    ranks_share_device: bool = False  # it gains nothing, but lets one GPU try several ranks
    engine_freeze_seconds: float = 5.0  # for the ranks from 1 on; 0 is no limit
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["fp8"] | None = None  # None takes the weights as they are stored
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    # "auto" runs the exact kernels too, but still starts on a GPU that fails their check.
    numerics: Literal["auto", "exact", "fast"] = "auto"
    model_impl: Literal["auto", "transformers"] = "auto"  # "auto" prefers a native family
    load_format: Literal["auto", "dummy"] = "auto"
    block_size: int = 32
    num_blocks: int | None = None
    free_gpu_memory_fraction: float = 0.9
    host_cache_gb: float = 0.0  # GiB for all ranks together; 0 is off
    gpu_memory_share: float = 1.0  # of the whole card, weights included
    max_batch_size: int | None = None  # None picks by device
    max_num_tokens: int | None = None  # None picks by device
    short_steps: bool = True  # beside streams, on a GPU, unless `max_num_tokens` is given
    max_pause_ms: float | None = None  # it takes the place of short steps
    max_seq_len: int | None = None  # None is the model's context
    speculative_tokens: int = 0  # the most that are drafted for a sequence in one step
    prefix_caching: bool = True
    cuda_graphs: bool = True
    overlap: bool | None = None  # launch a step before the last has ended; None: on a GPU only
    # False starts no NIXL agent. "if-possible" lets a worker that need not split do without.
    handoff: bool | Literal["if-possible"] = True
    lease_seconds: float = 30.0
    transfer_timeout_seconds: float = 10.0
    logits_processors: tuple[str, ...] = ()
    multimodal: bool = False  # False leaves a vision model's tower out, and serves text only
    encode_only: bool = False  # the tower alone: no language model and no KV cache
    mm_processor_kwargs: dict[str, Any] = {}
    embedding_cache_bytes: int = 2**28
