# The prefill half of a dense model of up to about 8B parameters, on one 80 GB GPU.
# A few prompts fill the GPU, so the token budget is large and the batch is small.
max_batch_size: 16
max_num_tokens: 16384
enable_chunked_prefill: true  # without it, TensorRT-LLM refuses prompts above max_num_tokens
guided_decoding_backend: llguidance  # prefill samples the first token, so it needs the grammar too

kv_cache_config:
  free_gpu_memory_fraction: 0.8  # long prompts need room for their activations

cuda_graph_config: null  # graphs speed up decode steps only
