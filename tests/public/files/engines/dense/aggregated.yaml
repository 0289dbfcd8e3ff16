# A dense model of up to about 8B parameters on one 80 GB GPU, doing both halves of each request.
max_batch_size: 128
max_num_tokens: 8192
enable_chunked_prefill: true  # without it, TensorRT-LLM refuses prompts above max_num_tokens
guided_decoding_backend: llguidance

kv_cache_config:
  free_gpu_memory_fraction: 0.85

cuda_graph_config:
  max_batch_size: 128
  enable_padding: true
