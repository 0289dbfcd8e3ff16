# A large FP8 mixture of experts, such as Qwen3-235B-A22B, on one node, doing both halves.
# Experts are spread over the 8 GPUs. Each GPU attends to its own requests, so the batch size and
# the token budget count for one GPU.
tensor_parallel_size: 8
moe_expert_parallel_size: 8
enable_attention_dp: true

max_seq_len: 32768
max_batch_size: 64
max_num_tokens: 4096
enable_chunked_prefill: true  # without it, TensorRT-LLM refuses prompts above max_num_tokens
guided_decoding_backend: llguidance

kv_cache_config:
  dtype: fp8
  free_gpu_memory_fraction: 0.7

cuda_graph_config:
  max_batch_size: 64
  enable_padding: true
