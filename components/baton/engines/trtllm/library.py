"""The one place that imports TensorRT-LLM, and what the installed release can do.

Features are probed, never inferred from a version number.
"""

import contextlib
import dataclasses
import inspect
from typing import Any

from baton.contract import StartError


class Library:
    def __init__(self) -> None:
        try:
            import tensorrt_llm
            from tensorrt_llm import llmapi
            from tensorrt_llm.executor.result import Logprob
            from tensorrt_llm.llmapi.llm_args import DecodingBaseConfig
            from tensorrt_llm.metrics import MetricsCollector
            from tensorrt_llm.scheduling_params import SchedulingParams
        except (ImportError, OSError, RuntimeError) as error:  # the last two: CUDA or MPI is absent
            raise StartError(
                f"TensorRT-LLM cannot be imported ({type(error).__name__}: {error}); "
                "install baton-llm[trtllm], or pass --engine builtin"
            ) from None
        self.version: str = tensorrt_llm.__version__
        self.LLM: Any = llmapi.LLM
        self.MultimodalEncoder: Any = llmapi.MultimodalEncoder
        self.TorchLlmArgs: Any = llmapi.TorchLlmArgs
        self.SamplingParams: Any = llmapi.SamplingParams
        self.GuidedDecodingParams: Any = llmapi.GuidedDecodingParams
        self.DisaggregatedParams: Any = llmapi.DisaggregatedParams
        self.SchedulingParams: Any = SchedulingParams
        self.Logprob: Any = Logprob
        self.MetricsCollector: Any = MetricsCollector
        self.RequestError: type[Exception] = llmapi.RequestError
        # A release that has this takes `speculative_config` only as an object.
        self.decoding_config_from_dict: Any = getattr(DecodingBaseConfig, "from_dict", None)
        self.SharedTensorContainer: Any = None
        with contextlib.suppress(ImportError):  # it is private, and only frees unused embeddings
            from tensorrt_llm._torch.shared_tensor import SharedTensorContainer

            self.SharedTensorContainer = SharedTensorContainer

        self.handoff_fields = _field_names(self.DisaggregatedParams)
        # Releases from before these ids may refuse a context-only request under that scheduler.
        self.overlaps_context_only = "disagg_request_id" in self.handoff_fields
        self.takes_priority = "priority" in inspect.signature(self.LLM.generate_async).parameters
        # Without this field, logprobs list the likeliest tokens only, and may lack the sampled one.
        self.reports_sampled_logprob = "logprobs_mode" in _field_names(self.SamplingParams)
        # The choice of samplers went away once the default one had learnt every option.
        self.has_one_sampler = "sampler_type" not in self.TorchLlmArgs.model_fields


def _field_names(record: Any) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(record))
