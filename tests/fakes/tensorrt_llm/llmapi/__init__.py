from ..disaggregated_params import DisaggregatedParams
from ..executor.utils import RequestError
from ..sampling_params import GuidedDecodingParams, SamplingParams
from .llm import LLM
from .llm_args import TorchLlmArgs
from .mm_encoder import MultimodalEncoder

__all__ = [
    "LLM",
    "DisaggregatedParams",
    "GuidedDecodingParams",
    "MultimodalEncoder",
    "RequestError",
    "SamplingParams",
    "TorchLlmArgs",
]
