# The decode half of a dense model of up to about 8B parameters, on one 80 GB GPU.
max_batch_size: 256
max_num_tokens: 4096
enable_chunked_prefill: true  # lets this worker serve alone while no prefill worker is up
guided_decoding_backend: llguidance

kv_cache_config:
  free_gpu_memory_fraction: 0.85

cuda_graph_config:
  max_batch_size: 256
  enable_padding: true
