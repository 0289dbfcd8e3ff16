# The prefill half of a large FP8 mixture of experts, such as Qwen3-235B-A22B, on one node.
# Experts are spread over the 8 GPUs. Each GPU attends to its own requests, so the batch size and
# the token budget count for one GPU.
tensor_parallel_size: 8
moe_expert_parallel_size: 8
enable_attention_dp: true

max_seq_len: 32768
max_batch_size: 8
max_num_tokens: 8192
enable_chunked_prefill: true  # without it, TensorRT-LLM refuses prompts above max_num_tokens
guided_decoding_backend: llguidance

kv_cache_config:
  dtype: fp8  # the same on prefill and decode
  free_gpu_memory_fraction: 0.5  # the experts' activations grow with the tokens of all 8 GPUs

cuda_graph_config: null  # graphs speed up decode steps only
