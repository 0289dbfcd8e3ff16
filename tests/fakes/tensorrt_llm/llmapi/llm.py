import functools
import inspect
import json
import pickle

from .._fake.checkpoint import model_file
from .._fake.executor import Executor
from .._fake.release import LEGACY, REQUIRED, declared
from .._fake.vision import DefaultInputProcessor, VisionInputProcessor
from .._torch.shared_tensor import SharedTensorContainer
from ..executor.result import RequestOutput
from ..executor.utils import RequestError
from ..sampling_params import SamplingParams
from .llm_args import TorchLlmArgs

GPUS = 16
_GENERATE = inspect.Signature(
    inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=inspect.Parameter.empty if default is REQUIRED else default,
    )
    for name, _, default in [("self", None, REQUIRED), *declared("generate_async")]
)


class LLM:
    def __init__(self, model, **kwargs):
        if not LEGACY and kwargs.pop("sampler_type", "auto") not in ("auto", "TorchSampler"):
            raise ValueError("sampler_type has been removed")
        for key in kwargs.keys() - TorchLlmArgs.model_fields.keys():
            raise ValueError(f"LLM got invalid argument: {key}")
        self.args = args = TorchLlmArgs(model=model, **kwargs)
        graphs = args.cuda_graph_config
        sizes, largest = (graphs.batch_sizes, graphs.max_batch_size) if graphs else (None, 0)
        if not LEGACY and sizes and largest and max(sizes) != largest:
            raise ValueError("cuda_graph_config.max_batch_size must be the largest of batch_sizes")
        if (ranks := args.tensor_parallel_size * args.pipeline_parallel_size) > GPUS:
            raise RuntimeError(f"Only {GPUS} GPUs are available, but {ranks} are required.")
        self._config = json.loads(model_file(model, "config.json").read_text())
        self._config |= self._config.get("text_config", {})
        self._executor = Executor(args, self._config)

    @functools.cached_property
    def input_processor(self):
        kind = VisionInputProcessor if "vision_config" in self._config else DefaultInputProcessor
        return kind(self.args.model, self._config)

    @property
    def tokenizer(self):
        return None if self.args.skip_tokenizer_init else self.input_processor.tokenizer

    def generate_async(self, *args, **kwargs):
        bound = _GENERATE.bind(self, *args, **kwargs)
        bound.apply_defaults()
        call = bound.arguments
        self._executor.raise_if_down()
        if not 0 <= call.get("priority", 0.5) <= 1:
            raise ValueError("priority must be in [0, 1]")
        prompt, handoff = call["inputs"], call["disaggregated_params"]
        params = self._prepare(call["sampling_params"] or SamplingParams())
        handles, embeddings = getattr(handoff, "multimodal_embedding_handles", None), []
        if isinstance(prompt, dict) and handles is not None:
            prompt = self.input_processor.with_handles(prompt, handles)
        elif isinstance(prompt, dict):
            prompt, extra = self.input_processor(prompt, params)
            embeddings = [content for content, _ in (extra or {}).get("multimodal_data", ())]
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], int)):
            raise TypeError(f"Invalid type of inputs: {type(prompt)}")
        kind = handoff.request_type if handoff else "context_and_generation"
        if kind != "context_and_generation" and params.best_of > 1:
            raise ValueError("Disaggregated requests return one sequence")
        if kind == "context_only":
            params.max_tokens = 1
        if kind == "generation_only" and handoff.multimodal_embedding_handles is not None:
            raise ValueError("multimodal_embedding_handles must be None for generation_only")
        budget = self.args.max_num_tokens
        chunked = self.args.enable_chunked_prefill or kind == "generation_only"
        if budget and len(prompt) > budget and not chunked:
            raise RequestError(f"The prompt length should not exceed max_num_tokens ({budget})")
        handle = RequestOutput(self._executor, prompt, params, handoff)
        processors = pickle.loads(pickle.dumps(params.logits_processor))
        try:
            embeddings += [SharedTensorContainer(each).get_local_view() for each in handles or ()]
        except RuntimeError as error:
            handle._put(RequestError(str(error)))
            return handle
        if (
            kind != "generation_only"
            and max(prompt) >= self._config["vocab_size"]
            and not embeddings
        ):
            self._executor.violate("an expanded prompt is computed without its images")
        self._executor.submit(handle, call, kind, processors, b"".join(embeddings))
        return handle

    generate_async.__signature__ = _GENERATE

    def get_stats(self, timeout=2):
        return self._executor.drain(self._executor.stats, timeout)

    def get_kv_cache_events(self, timeout=2):
        return self._executor.drain(self._executor.events, timeout)

    def shutdown(self):
        self._executor.shutdown()

    if not LEGACY:

        def get_kv_cache_capacity(self):
            pool = self._executor.pools[0]
            sizes = {"maxNumBlocks": pool.size, "tokensPerBlock": pool.block_size}
            return sizes | {"maxNumTokens": pool.size * pool.block_size}

        def _check_health(self):
            return self._executor._fatal_error is None and not self._executor.stopped

    def _prepare(self, params):
        if params.end_id is None:
            if self.args.skip_tokenizer_init:
                raise ValueError("tokenizer is required to reset end_id if it is None")
            params.end_id = params.pad_id = self._config["eos_token_id"]
        elif params.stop or params.bad:
            raise RuntimeError("SamplingParams.stop is not processed by tokenizer")
        params.return_perf_metrics |= self.args.return_perf_metrics
        return params
