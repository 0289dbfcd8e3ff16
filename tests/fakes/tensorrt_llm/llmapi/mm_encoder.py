import tempfile
from types import SimpleNamespace

from .._torch.shared_tensor import SharedTensorContainer
from ..disaggregated_params import DisaggregatedParams
from ..sampling_params import SamplingParams
from .llm import LLM


class MultimodalEncoder(LLM):
    def __init__(self, model, trust_remote_code=False, tensor_parallel_size=1, **kwargs):
        sizes = {"tensor_parallel_size": tensor_parallel_size}
        super().__init__(model, trust_remote_code=trust_remote_code, **sizes, **kwargs)
        self._memory = tempfile.TemporaryDirectory(prefix="fake-trtllm-")

    def generate(self, inputs, use_tqdm=True):
        if use_tqdm:
            self._executor.violate("a progress bar for each request")
        return [self._encode(each) for each in inputs]

    def shutdown(self):
        super().shutdown()
        self._memory.cleanup()

    def _encode(self, inputs):
        self._executor.raise_if_down()
        prompt, extra = self.input_processor(inputs, SamplingParams())
        if len(prompt) > self.args.max_num_tokens:
            raise ValueError("The prompt length should not exceed max_num_tokens")
        images = extra["multimodal_data"]
        params = DisaggregatedParams(
            multimodal_embedding_handles=[
                SharedTensorContainer._share(self._memory.name, *each) for each in images
            ],
            multimodal_hashes=[list(content[:8]) for content, _ in images],
        )
        return SimpleNamespace(disaggregated_params=params, prompt_token_ids=prompt)
