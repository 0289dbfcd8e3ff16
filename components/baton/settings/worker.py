"""Every flag of `python -m worker`. One that is named like a field of `BuiltinOptions` sets it."""

# ruff: noqa: RUF009 (`setting` returns a dataclass field, not a shared default)

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from baton.settings import parser_names, worker_values
from baton.settings.other_servers import ENGINE_FLAGS, SERVER_FLAGS
from baton.settings.runtime import RuntimeSettings
from baton.settings.schema.setting import UnsupportedFlags, setting
from baton.settings.unsupported import NO_DIFFUSION, NO_GMS, UNSUPPORTED_FLAGS

Role = Literal["prefill", "decode", "aggregated", "encode"]
DECODING_ROLES = ("decode", "aggregated")
CHANGEABLE_ROLES: tuple[Role, ...] = ("prefill", "decode", "aggregated")
WHOLE_GPU_FLAG = "--gpu-memory-utilization"  # an alias on the built-in engine only

_model = partial(setting, group="Model")
_role = partial(setting, group="Role")
_engine = partial(setting, group="Engine")
_memory = partial(setting, group="Batches and memory")
_parallel = partial(setting, group="Parallelism")
_images = partial(setting, group="Images")
_api = partial(setting, group="API")
_operation = partial(setting, group="Operation")
_older = partial(setting, group="Older launch scripts")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(RuntimeSettings):
    """Serve a model as a prefill, decode, aggregated or encode worker."""

    unsupported_flags: ClassVar[tuple[UnsupportedFlags, ...]] = (
        *UNSUPPORTED_FLAGS,
        *SERVER_FLAGS,
        *ENGINE_FLAGS,
    )

    model: str = _model(
        "",
        "A Hugging Face name or a folder. Required.",
        aliases=("--model-path",),
        env=("TRTLLM_MODEL", "DYN_TRTLLM_MODEL"),
        metavar="MODEL",
    )
    served_model_name: str | None = _model(
        None,
        "The name that clients ask for. By default, the value of `--model`.",
        env=("DYN_TRTLLM_SERVED_MODEL_NAME",),
    )
    tokenizer: str | None = _model(
        None,
        "A tokenizer to use in place of the model's own.",
        env=("TRTLLM_TOKENIZER",),
        borrowed=("--tokenizer-path",),
    )
    revision: str | None = _model(
        None,
        "The model's branch, tag or commit on the Hugging Face Hub.",
        env=("DYN_TRTLLM_REVISION",),
    )
    trust_remote_code: bool = _model(
        False,
        "Let TensorRT-LLM run code from the model's repository. The built-in engine never does.",
        env=("TRTLLM_TRUST_REMOTE_CODE",),
    )
    dtype: str = _model(
        "auto",
        "The type of the weights. `auto` is the checkpoint's on a GPU and float32 on the CPU.",
        choices=("auto", "float32", "bfloat16", "float16"),
        synonyms={"half": "float16", "float": "float32"},
        env=("BATON_DTYPE",),
    )
    quantization: Literal["fp8"] | None = _model(
        None,
        "Quantize the weights as they load, on the built-in engine. A checkpoint that is in FP8 "
        "already needs no flag.",
        env=("BATON_QUANTIZATION",),
    )
    numerics: Literal["auto", "exact", "fast"] = _model(
        "auto",
        "`exact` gives a request the same tokens and logprobs, bit for bit, however it is run, and "
        "needs the built-in engine. `fast` drops that promise for speed. `auto` is `exact` on the "
        "built-in engine, unless its GPU fails a check at the start.",
        env=("BATON_NUMERICS",),
    )
    model_impl: Literal["auto", "transformers"] = _model(
        "auto",
        "`transformers` runs the model on its code there, on the built-in engine, even if it has a "
        "native family.",
        env=("BATON_MODEL_IMPL",),
    )
    load_format: str = _model(
        "auto",
        "`dummy` makes up the weights, for benchmarks.",
        choices=("auto", "dummy"),
        refused={"gms": NO_GMS},
        env=("DYN_TRTLLM_LOAD_FORMAT",),
    )

    disaggregation_mode: str = _role(
        "prefill_and_decode",
        "Which part of a request this worker computes. The last four all mean prefill and decode.",
        choices=("encode", "prefill", "decode", "prefill_and_decode", "aggregated", "agg", "pd"),
        env=("DYN_TRTLLM_DISAGGREGATION_MODE",),
    )
    endpoint: str | None = _role(
        None,
        "Where the worker registers. By default `dyn://NAMESPACE.backend.generate`, "
        "with `prefill` or `encode` in place of `backend` for those roles.",
        env=("DYN_ENDPOINT",),
        metavar="ENDPOINT",
        read=worker_values.to_endpoint,
    )
    kv_lease_seconds: float | None = _role(
        None,
        "How long the built-in engine keeps a prompt's blocks for a decode worker that is silent. "
        "By default 30.",
        env=("BATON_KV_LEASE_SECONDS",),
        builtin_option="lease_seconds",
        above=0,
    )
    kv_transfer_timeout_seconds: float | None = _role(
        None,
        "The time allowed for moving one KV cache. "
        "By default 10 on the built-in engine and 60 on TensorRT-LLM.",
        env=("BATON_KV_TRANSFER_TIMEOUT_SECONDS",),
        builtin_option="transfer_timeout_seconds",
        above=0,
        maximum=86400,
    )

    engine: Literal["auto", "trtllm", "builtin"] = _engine(
        "auto",
        "`auto` takes TensorRT-LLM when it imports and a GPU is present, "
        "unless another flag asks for what only the built-in engine offers.",
        env=("BATON_ENGINE",),
    )
    engine_client: Literal["child-process", "in-process"] = _engine(
        "child-process",
        "Where the engine runs. A built-in engine with several ranks needs `child-process`.",
        env=("BATON_ENGINE_CLIENT",),
    )
    device: str = _engine(
        "auto",
        "The built-in engine's device: `auto`, `cpu`, `cuda` or `cuda:N`. "
        "Further ranks take the GPUs that follow it.",
        env=("BATON_DEVICE",),
        metavar="DEVICE",
        read=worker_values.to_device,
    )
    extra_engine_args: Path | None = _engine(
        None,
        "A YAML or JSON file of TensorRT-LLM `LLM` arguments. It wins over flags.",
        env=("DYN_TRTLLM_EXTRA_ENGINE_ARGS",),
    )
    override_engine_args: dict[str, Any] | None = _engine(
        None, "Engine arguments that win over the file.", env=("DYN_TRTLLM_OVERRIDE_ENGINE_ARGS",)
    )
    trtllm: tuple[tuple[str, str], ...] = _engine(
        (),
        "One engine argument that wins over all others, "
        "as in `--trtllm.kv_cache_config.dtype fp8`.",
        dotted=True,
    )
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = _engine(
        None,
        "TensorRT-LLM needs one for structured output.",
        env=("DYN_TRTLLM_GUIDED_DECODING_BACKEND",),
    )
    enforce_eager: bool = _engine(
        False, "Capture no CUDA graphs.", borrowed=("--disable-cuda-graph",)
    )
    speculative_tokens: int = _engine(
        0,
        "The most tokens to draft for an answer in one step, from n-grams of its prompt and "
        "itself. 0 is off.",
        env=("BATON_SPECULATIVE_TOKENS",),
        minimum=0,
        maximum=32,
    )
    logits_processor: tuple[str, ...] = _engine(
        (),
        "Code that edits the logits of every request.",
        env=("BATON_LOGITS_PROCESSORS",),
        builtin_option="logits_processors",
        metavar="MODULE:FACTORY",
        read=worker_values.to_factory,
    )

    max_batch_size: int | None = _memory(
        None,
        "The most requests in one step. By default the engine chooses.",
        env=("TRTLLM_MAX_BATCH_SIZE", "DYN_TRTLLM_MAX_BATCH_SIZE"),
        borrowed=("--max-num-seqs", "--max-running-requests"),
        minimum=1,
    )
    max_num_tokens: int | None = _memory(
        None,
        "The token budget of one step. By default the engine chooses, and the built-in one takes "
        "shorter steps on a GPU while answers stream.",
        env=("TRTLLM_MAX_NUM_TOKENS", "DYN_TRTLLM_MAX_NUM_TOKENS"),
        borrowed=("--max-num-batched-tokens",),
        read=worker_values.to_tokens,
        minimum=1,
    )
    max_pause_ms: float | None = _memory(
        None,
        "The longest time between two tokens of a stream that you accept. The built-in engine "
        "learns its step times, and sizes each step's share of prompts to stay within it. "
        "`--max-num-tokens` stays the upper bound of a step. Off by default.",
        env=("BATON_MAX_PAUSE_MS",),
        metavar="MS",
        above=0,
    )
    max_seq_len: int | None = _memory(
        None,
        "The most tokens in a prompt and its answer together. By default the model's context.",
        env=("TRTLLM_MAX_SEQ_LEN", "DYN_TRTLLM_MAX_SEQ_LEN"),
        borrowed=("--max-model-len", "--context-length"),
        read=worker_values.to_tokens,
        refused=dict.fromkeys(("auto", "-1"), "give a number, or leave the flag out"),
        minimum=1,
    )
    max_beam_width: int = _memory(
        1,
        "Accepted, but the engine runs with 1: beam search cannot pass Dynamo's frontend.",
        env=("TRTLLM_MAX_BEAM_WIDTH", "DYN_TRTLLM_MAX_BEAM_WIDTH"),
        minimum=1,
    )
    kv_block_size: int = _memory(
        32,
        "Tokens in one KV block. Prefill and decode must agree. Unless it is given, "
        "TensorRT-LLM takes the model's own default, which for most models is this one.",
        env=("DYN_TRTLLM_KV_BLOCK_SIZE",),
        borrowed=("--block-size", "--page-size"),
        builtin_option="block_size",
        minimum=1,
    )
    kv_cache_dtype: str = _memory(
        "auto",
        "`fp8` halves the KV cache of a 16-bit model. `auto` is the model's type. "
        "Prefill and decode must agree.",
        choices=("auto", "fp8"),
        synonyms={"fp8_e4m3": "fp8"},
        env=("BATON_KV_CACHE_DTYPE",),
    )
    num_kv_blocks: int | None = _memory(
        None,
        "Blocks of `--kv-block-size` in the KV pool. By default it is sized from free memory.",
        env=("BATON_NUM_KV_BLOCKS",),
        builtin_option="num_blocks",
        minimum=1,
    )
    enable_prefix_caching: bool | None = _memory(
        None, "Reuse the KV cache of earlier prompts. Both engines do by default."
    )
    enable_chunked_prefill: bool | None = _memory(
        None, "Compute a long prompt over several steps. The built-in engine always does."
    )
    host_cache_gb: float = _memory(
        0.0,
        "Host memory that keeps the blocks which the KV pool evicts, in GiB for all of the "
        "worker's ranks together. 0 is off.",
        env=("BATON_HOST_CACHE_GB",),
        borrowed=("--kv-offloading-size",),
        minimum=0,
        maximum=1_000_000,
    )
    free_gpu_memory_fraction: float = _memory(
        0.9,
        "The KV pool's part of the GPU memory that the weights leave free.",
        env=("TRTLLM_KV_CACHE_FREE_GPU_MEMORY_FRACTION", "DYN_TRTLLM_FREE_GPU_MEMORY_FRACTION"),
        above=0,
        maximum=1,
    )
    gpu_memory_share: float = _memory(
        1.0,
        "This worker's part of its GPU, weights included. `baton up` sets it for workers that "
        "share one. On TensorRT-LLM it scales the fraction above.",
        env=("BATON_GPU_MEMORY_SHARE",),
        borrowed=(WHOLE_GPU_FLAG,),
        above=0,
        maximum=1,
    )

    tensor_parallel_size: int = _parallel(
        1,
        "GPUs that share each layer. On the CPU, the built-in engine starts this many processes.",
        env=("TRTLLM_TP_SIZE", "DYN_TRTLLM_TENSOR_PARALLEL_SIZE"),
        borrowed=("--tp", "--tp-size"),
        minimum=1,
    )
    pipeline_parallel_size: int = _parallel(
        1,
        "Stages that the layers are divided into, on TensorRT-LLM.",
        env=("TRTLLM_PP_SIZE", "DYN_TRTLLM_PIPELINE_PARALLEL_SIZE"),
        borrowed=("--pp", "--pp-size"),
        minimum=1,
    )
    expert_parallel_size: int | None = _parallel(
        None,
        "Groups that the experts are divided into, among the tensor-parallel GPUs.",
        env=("DYN_TRTLLM_EXPERT_PARALLEL_SIZE",),
        borrowed=("--ep", "--ep-size"),
        minimum=1,
    )
    enable_attention_dp: bool = _parallel(
        False,
        "Give each tensor-parallel GPU its own requests and KV cache, on TensorRT-LLM.",
        env=("DYN_TRTLLM_ENABLE_ATTENTION_DP",),
    )
    gpus_per_node: int | None = _parallel(
        None,
        "GPUs on each node of a TensorRT-LLM worker that spans several.",
        env=("DYN_TRTLLM_GPUS_PER_NODE",),
        minimum=1,
    )

    modality: Literal["text", "multimodal"] = _images(
        "text",
        "`multimodal` lets prompts hold images. Every worker of the model needs it, "
        "and the encode role implies it.",
        refused={"image_diffusion": NO_DIFFUSION, "video_diffusion": NO_DIFFUSION},
        env=("DYN_TRTLLM_MODALITY",),
    )
    enable_multimodal: bool = _images(
        False, "The same as `--modality multimodal`.", env=("DYN_TRTLLM_ENABLE_MULTIMODAL",)
    )
    encode_endpoint: str | None = _images(
        None,
        "Where this worker's images are encoded, as in `dyn://dynamo.encode.generate`. "
        "A graph sets it. Without it the worker encodes them itself.",
        env=("DYN_TRTLLM_ENCODE_ENDPOINT",),
        metavar="ENDPOINT",
        read=worker_values.to_endpoint,
    )
    mm_processor_kwargs: dict[str, Any] | None = _images(
        None,
        "Options for the model's `transformers` processor. All its workers must agree.",
        env=("BATON_MM_PROCESSOR_KWARGS",),
    )
    multimodal_embedding_cache_capacity_gb: float = _images(
        0.25,
        "The built-in engine's room for the embeddings of images, in GiB.",
        env=("DYN_MULTIMODAL_EMBEDDING_CACHE_CAPACITY_GB",),
        minimum=0,
    )
    allowed_local_media_path: Path | None = _images(
        None,
        "A folder whose files a request may name by `file:` URL.",
        env=("DYN_TRTLLM_ALLOWED_LOCAL_MEDIA_PATH",),
    )
    allow_private_media_urls: bool = _images(
        False,
        "Fetch images from loopback, private and link-local addresses too. "
        "A frontend that no graph starts needs the variable as well.",
        env=("DYN_MM_ALLOW_INTERNAL",),
    )
    media_timeout_seconds: float = _images(
        10.0,
        "The time allowed for fetching all the images of a request.",
        env=("BATON_MEDIA_TIMEOUT_SECONDS",),
        above=0,
        maximum=3600,
    )
    max_file_size_mb: float = _images(
        50,
        "The largest image file, in MiB.",
        env=("DYN_TRTLLM_MAX_FILE_SIZE_MB",),
        above=0,
        maximum=1024,
    )
    max_image_pixels: int = _images(
        50_000_000,
        "The most pixels in an image.",
        env=("BATON_MAX_IMAGE_PIXELS",),
        minimum=1,
        maximum=89_000_000,  # Pillow treats a larger image as a decompression bomb
    )
    max_images: int = _images(
        8, "The most images in a request.", env=("BATON_MAX_IMAGES",), minimum=1
    )

    endpoint_types: str = _api(
        "chat,completions",
        "The routes to offer: `chat`, `completions`, both, or `none`.",
        aliases=("--dyn-endpoint-types",),
        env=("DYN_ENDPOINT_TYPES",),
        read=worker_values.to_endpoint_types,
    )
    custom_jinja_template: Path | None = _api(
        None,
        "A chat template to use in place of the model's own.",
        env=("DYN_CUSTOM_JINJA_TEMPLATE",),
        borrowed=("--chat-template",),
        read=worker_values.to_template,
        must_exist=True,
    )
    dyn_tool_call_parser: str | None = _api(
        None,
        "Dynamo's parser for the model's tool calls, or `none` for the raw text. Unset, it follows "
        "from the chat template.",
        env=("DYN_TOOL_CALL_PARSER",),
        borrowed=("--tool-call-parser",),
        synonyms=parser_names.TOOL_CALL_SYNONYMS,
    )
    dyn_reasoning_parser: str | None = _api(
        None,
        "Dynamo's parser for the model's reasoning, or `none` for the raw text. Unset, it follows "
        "from the chat template.",
        env=("DYN_REASONING_PARSER",),
        borrowed=("--reasoning-parser",),
        synonyms=parser_names.REASONING_SYNONYMS,
    )
    dyn_default_thinking_mode: Literal["enabled", "disabled"] | None = _api(
        None,
        "Whether the model reasons when a request does not say.",
        env=("DYN_DEFAULT_THINKING_MODE",),
    )
    dyn_structural_tag: dict[str, Any] | None = _api(
        None,
        "Hold tool calls to their schemas. Alone it turns this on; it also takes Dynamo's options "
        "as JSON, or `false`. TensorRT-LLM needs the `xgrammar` backend for it.",
        env=("DYN_STRUCTURAL_TAG",),
        const="true",
        read=worker_values.to_structural_tag,
    )
    exclude_tools_when_tool_choice_none: bool = _api(
        True,
        "Leave the tools out of the prompt when `tool_choice` is `none`.",
        env=("DYN_EXCLUDE_TOOLS_WHEN_TOOL_CHOICE_NONE",),
    )

    publish_kv_events: bool = _operation(
        True,
        "Tell the router which blocks are cached.",
        aliases=("--publish-events-and-metrics",),
        env=("DYN_TRTLLM_PUBLISH_KV_EVENTS", "DYN_TRTLLM_PUBLISH_EVENTS_AND_METRICS"),
    )
    publish_metrics: bool = _operation(
        True,
        "Report the engine's load, its statistics and its forward-pass metrics.",
        aliases=("--publish-events-and-metrics",),
        env=("DYN_TRTLLM_PUBLISH_METRICS", "DYN_TRTLLM_PUBLISH_EVENTS_AND_METRICS"),
    )
    fpm_trace: bool = _operation(
        False,
        "Have Dynamo write the forward-pass metrics to trace files too.",
        env=("DYN_FPM_TRACE",),
        exported=True,
    )
    forwardpass_metric_port: int | None = _operation(
        None,
        "Any value publishes forward-pass metrics even without `--publish-metrics`, as Dynamo's "
        "operator expects. No port is opened.",
        env=("DYN_FORWARDPASS_METRIC_PORT",),
    )
    health_check_payload: dict[str, Any] | None = _operation(
        None, "The request that health checks send, or `@FILE`.", env=("DYN_HEALTH_CHECK_PAYLOAD",)
    )
    max_queued_requests: int = _operation(
        512,
        "How many requests may wait beyond a full batch. More are refused with a 503.",
        env=("BATON_MAX_QUEUED_REQUESTS",),
        minimum=0,
    )
    health_check_seconds: float = _operation(
        10.0,
        "How often an idle worker answers that request. 0: only at its start.",
        env=("BATON_HEALTH_CHECK_SECONDS", "DYN_CANARY_WAIT_TIME"),
        minimum=0,
    )
    engine_freeze_seconds: float = _operation(
        5.0,
        "End the worker when its engine's process, or a rank of the built-in engine, has not run "
        "at all for this long. 0: never.",
        env=("BATON_ENGINE_FREEZE_SECONDS",),
        minimum=0,
        read=worker_values.to_stall_seconds,
    )
    engine_step_seconds: float = _operation(
        60.0,
        "End the worker when a step or a thread of its engine is stuck for this long. 0: never.",
        env=("BATON_ENGINE_STEP_SECONDS",),
        minimum=0,
        read=worker_values.to_stall_seconds,
    )
    control_host: str = _operation(
        "127.0.0.1",
        "The address for `/live`, `/ready` and control calls.",
        env=("BATON_CONTROL_HOST", "DYN_SYSTEM_HOST"),
        metavar="ADDRESS",
    )
    control_port: int = _operation(
        0, "Their port. 0 is any free one.", env=("BATON_CONTROL_PORT",), minimum=0, maximum=65535
    )
    engine_request_limit: int | None = _operation(
        None,
        "Admit this many requests at once, queue 16 more, and refuse the rest.",
        env=("DYN_ENGINE_REQUEST_LIMIT",),
        minimum=1,
        exported=True,
    )
    drain_seconds: float = _operation(
        30.0,
        "How long open requests get to finish after SIGTERM.",
        env=("BATON_DRAIN_SECONDS",),
        minimum=0,
    )
    dry_run: bool = _operation(
        False, "Print the resolved settings and engine arguments as JSON, and exit."
    )
    dump_config_to: Path | None = _operation(
        None, "Write that JSON to a file, and go on.", env=("DYN_DUMP_CONFIG_TO",)
    )

    migration_limit: int | None = _older(
        None,
        "How often a request may move to another worker. This is the frontend's setting: "
        "a graph applies it there.",
        minimum=0,
    )
    disaggregation_strategy: Literal["prefill_first", "decode_first"] | None = _older(
        None, "Either way, the frontend calls prefill and then decode."
    )
    next_endpoint: str | None = _older(
        None,
        "The frontend finds the other role itself, within the namespace.",
        metavar="ENDPOINT",
        read=worker_values.to_endpoint,
    )

    @property
    def publishes_forward_passes(self) -> bool:
        return self.publish_metrics or self.fpm_trace or self.forwardpass_metric_port is not None
