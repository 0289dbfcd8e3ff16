"""The flags of vLLM and SGLang that are no alias of a worker's flag, each with its equivalent."""

from baton.settings.schema.setting import UnsupportedFlags
from baton.settings.schema.values import FALSE_WORDS, TRUE_WORDS


def _refused(names: str, reason: str, harmless: tuple[str, ...] = ()) -> UnsupportedFlags:
    return UnsupportedFlags(reason, {f"--{name}": None for name in names.split()}, harmless)


# `baton serve` takes these itself.
SERVER_FLAGS = (
    _refused(
        "host port",
        "a worker has no HTTP API; give it to `baton serve`, or set it under a graph's `frontend`",
    ),
    _refused(
        "api-key ssl-certfile ssl-keyfile",
        "give it to `baton serve`, or set `api-key`, `tls-cert-path` and `tls-key-path` under a "
        "graph's `gateway`",
    ),
    _refused(
        "data-parallel-size dp-size dp",
        "each copy of the model is a worker; give it to `baton serve`, or set a group's `replicas`",
        ("1",),
    ),
    _refused("enable-log-requests", "use `--log-requests`", FALSE_WORDS),
)

ENGINE_FLAGS = (
    _refused(
        "mem-fraction-static",
        "it counts only weights and KV cache; `--gpu-memory-share` is a worker's part of the GPU "
        "with its activations too, and `--free-gpu-memory-fraction` is the KV pool's part of what "
        "the weights leave",
    ),
    _refused(
        "max-total-tokens kv-cache-memory-bytes num-gpu-blocks-override",
        "size the KV pool with `--num-kv-blocks`, in blocks of `--kv-block-size` tokens, which is "
        "32 by default",
    ),
    _refused(
        "chunked-prefill-size max-prefill-tokens long-prefill-token-threshold",
        "prompts and answers share one budget for a step, which is `--max-num-tokens`",
    ),
    _refused("disable-radix-cache", "use `--no-enable-prefix-caching`", FALSE_WORDS),
    _refused(
        "swap-space enable-hierarchical-cache hicache-size hicache-ratio kv-offloading-backend",
        "`--host-cache-gb` keeps evicted KV cache in host memory, in GiB for all of a worker's "
        "ranks together",
        FALSE_WORDS,
    ),
    _refused(
        "cpu-offload-gb",
        "the weights stay on the device; `--quantization fp8` or `--tensor-parallel-size` makes "
        "them fit",
        ("0",),
    ),
    _refused(
        "enable-expert-parallel",
        "set `--expert-parallel-size` to the value of `--tensor-parallel-size`",
        FALSE_WORDS,
    ),
    _refused(
        "enable-dp-attention",
        "`--enable-attention-dp` gives each tensor-parallel GPU its own requests, on TensorRT-LLM",
        FALSE_WORDS,
    ),
    _refused(
        "distributed-executor-backend nnodes node-rank dist-init-addr",
        "a worker starts its own ranks; one that spans machines needs a graph's `nodes-per-worker`",
        ("mp",),
    ),
    _refused(
        "kv-transfer-config disaggregation-transfer-backend disaggregation-bootstrap-port",
        "prefill and decode workers find each other and use NIXL; use `baton serve --split`, or a "
        "group's `role`",
        ("nixl",),
    ),
    _refused(
        "speculative-config speculative-algorithm speculative-model speculative-draft-model-path "
        "num-speculative-tokens speculative-num-draft-tokens speculative-num-steps",
        "`--speculative-tokens N` drafts from n-grams; a draft model needs TensorRT-LLM, with "
        "`speculative_config` in the engine file",
    ),
    _refused(
        "enable-deterministic-inference",
        "use `--numerics exact`, which the built-in engine gives by default",
        FALSE_WORDS,
    ),
    _refused("seed random-seed", "a worker has no seed; give each request its own `seed`"),
    _refused(
        "enable-lora lora-modules lora-paths max-loras max-lora-rank",
        "Baton serves no LoRA adapters; merge the adapter into its model",
        FALSE_WORDS,
    ),
    _refused(
        "limit-mm-per-prompt limit-mm-data-per-request",
        "use `--max-images N`, with `--modality multimodal`",
    ),
    _refused(
        "structured-outputs-config grammar-backend",
        "the built-in engine always has structured output, and TensorRT-LLM takes "
        "`--guided-decoding-backend`",
    ),
    _refused(
        "default-chat-template-kwargs",
        "use `--dyn-default-thinking-mode`, or send `chat_template_kwargs` with each request",
    ),
    _refused(
        "generation-config override-generation-config sampling-defaults",
        "the defaults for sampling are those of the model's generation_config.json",
        ("auto", "model"),
    ),
    _refused(
        "hf-overrides json-model-override-args rope-scaling",
        "edit config.json in a copy of the model's folder",
    ),
    _refused("tokenizer-mode", "Baton reads the model's tokenizer, or `--tokenizer`", ("auto",)),
    _refused("download-dir", "set the variable `HF_HUB_CACHE`"),
    _refused("hf-token", "set the variable `HF_TOKEN`"),
    _refused("log-level uvicorn-log-level", "set the variable `DYN_LOG`"),
    _refused("config", "write the flags under `args` in a graph, and run it with `baton up`"),
    _refused("task runner", "Baton only generates text", ("auto", "generate")),
    _refused(
        "attention-backend compilation-config enable-torch-compile",
        "the built-in engine chooses its own kernels, and TensorRT-LLM takes `--extra-engine-args`",
        FALSE_WORDS,
    ),
    _refused(
        "enable-auto-tool-choice enable-metrics enable-prompt-tokens-details enable-cache-report",
        "tool calls, metrics and counts of cached tokens are on already",
        TRUE_WORDS,
    ),
    _refused(
        "disable-log-requests disable-log-stats",
        "a worker logs no statistics, and logs requests only under `--log-requests`",
        TRUE_WORDS,
    ),
)
