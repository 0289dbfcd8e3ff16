# The decode half of a large FP8 mixture of experts, such as Qwen3-235B-A22B, on one node.
# Experts are spread over the 8 GPUs. Each GPU attends to its own requests, so the batch size and
# the token budget count for one GPU.
tensor_parallel_size: 8
moe_expert_parallel_size: 8
enable_attention_dp: true

max_seq_len: 32768
max_batch_size: 128
max_num_tokens: 1024
enable_chunked_prefill: true  # lets this worker serve alone while no prefill worker is up
guided_decoding_backend: llguidance

kv_cache_config:
  dtype: fp8  # the same on prefill and decode
  free_gpu_memory_fraction: 0.8

cuda_graph_config:
  max_batch_size: 128
  enable_padding: true
