# What release 0.1.0 made of each file here: a graph's processes, each with its module and flags,
# and an engine file's arguments for TensorRT-LLM. The default block size is left out, since a
# model may have its own.
graphs/agg.yaml:
  frontend: baton.frontend --port=8000 --router-mode=kv
  worker-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=aggregated
graphs/disagg.yaml:
  frontend: baton.frontend --port=8000 --router-mode=kv
  prefill-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill
  decode-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=decode
graphs/disagg_router.yaml:
  frontend: baton.frontend --port=8000 --router-mode=kv
  prefill-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill
  prefill-1: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill
  decode-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=decode
  decode-1: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=decode
graphs/docs-balance-1.yaml:
  frontend: baton.frontend
  prefill-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill
  prefill-1: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill
  decode-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=decode
  balancer: baton.balance --ttft=2s --itl=100ms --min-prefill=1 --min-decode=1
graphs/docs-deploy-1.yaml:
  frontend: baton.frontend
  prefill-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill
  decode-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=decode
graphs/docs-gateway-1.yaml:
  frontend: baton.frontend
  prefill-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill
  decode-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=decode
  gateway: baton.gateways --port=8080 --frontend-url=http://127.0.0.1:8000
graphs/docs-graphs-1.yaml:
  frontend: baton.frontend --port=8000 --router-mode=kv
  prefill-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill --max-num-tokens=2048
  prefill-1: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill --max-num-tokens=2048
  decode-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=decode --max-batch-size=64 --max-num-tokens=2048
graphs/docs-graphs-2.yaml:
  frontend-0: baton.frontend --router-replica-sync=true
  frontend-1: baton.frontend --router-replica-sync=true --port=8001
  prefill-0: worker --model=meta-llama/Llama-3.1-70B-Instruct --disaggregation-mode=prefill --tensor-parallel-size=2
  prefill-1: worker --model=meta-llama/Llama-3.1-70B-Instruct --disaggregation-mode=prefill --tensor-parallel-size=2
  prefill-2: worker --model=meta-llama/Llama-3.1-70B-Instruct --disaggregation-mode=prefill --tensor-parallel-size=2
  prefill-3: worker --model=meta-llama/Llama-3.1-70B-Instruct --disaggregation-mode=prefill --tensor-parallel-size=2
  decode-0: worker --model=meta-llama/Llama-3.1-70B-Instruct --disaggregation-mode=decode --tensor-parallel-size=8
  gateway: baton.gateways --host=0.0.0.0 --port=8080 --frontend-url=http://127.0.0.1:8000 --frontend-url=http://127.0.0.1:8001
graphs/docs-graphs-3.yaml:
  frontend: baton.frontend
  worker-0: worker --model=deepseek-ai/DeepSeek-V3 --disaggregation-mode=aggregated --engine=trtllm --tensor-parallel-size=16 --gpus-per-node=8
graphs/docs-graphs-4.yaml:
  frontend: baton.frontend
  worker-0: worker --model=meta-llama/Llama-3.1-8B-Instruct --disaggregation-mode=aggregated
graphs/multimodal.yaml:
  frontend: baton.frontend --port=8000 --router-mode=kv
  encode-0: 'worker --model=HuggingFaceTB/SmolVLM-256M-Instruct --disaggregation-mode=encode --modality=multimodal --mm-processor-kwargs={"do_image_splitting": false}'
  prefill-0: 'worker --model=HuggingFaceTB/SmolVLM-256M-Instruct --disaggregation-mode=prefill --modality=multimodal --encode-endpoint=dyn://dynamo.encode.generate --mm-processor-kwargs={"do_image_splitting": false}'
  decode-0: 'worker --model=HuggingFaceTB/SmolVLM-256M-Instruct --disaggregation-mode=decode --modality=multimodal --encode-endpoint=dyn://dynamo.encode.generate --mm-processor-kwargs={"do_image_splitting": false}'
graphs/multinode.yaml:
  frontend: baton.frontend --port=8000 --router-mode=kv
  prefill-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=prefill
  decode-0: worker --model=HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode=decode
engines/dense/aggregated.yaml:
  backend: pytorch
  disable_overlap_scheduler: false
  enable_iter_perf_stats: true
  scheduler_config:
    capacity_scheduler_policy: GUARANTEED_NO_EVICT
  kv_cache_config:
    event_buffer_max_size: 100000
    free_gpu_memory_fraction: 0.85
  model: m
  trust_remote_code: false
  dtype: auto
  load_format: auto
  max_beam_width: 1
  tensor_parallel_size: 1
  pipeline_parallel_size: 1
  enable_attention_dp: false
  max_batch_size: 128
  max_num_tokens: 8192
  enable_chunked_prefill: true
  guided_decoding_backend: llguidance
  cuda_graph_config:
    max_batch_size: 128
    enable_padding: true
engines/dense/decode.yaml:
  backend: pytorch
  disable_overlap_scheduler: false
  enable_iter_perf_stats: true
  scheduler_config:
    capacity_scheduler_policy: GUARANTEED_NO_EVICT
  kv_cache_config:
    event_buffer_max_size: 100000
    free_gpu_memory_fraction: 0.85
  cache_transceiver_config:
    backend: NIXL
    kv_transfer_timeout_ms: 60000
  model: m
  trust_remote_code: false
  dtype: auto
  load_format: auto
  max_beam_width: 1
  tensor_parallel_size: 1
  pipeline_parallel_size: 1
  enable_attention_dp: false
  max_batch_size: 256
  max_num_tokens: 4096
  enable_chunked_prefill: true
  guided_decoding_backend: llguidance
  cuda_graph_config:
    max_batch_size: 256
    enable_padding: true
engines/dense/prefill.yaml:
  backend: pytorch
  disable_overlap_scheduler: true
  enable_iter_perf_stats: true
  scheduler_config:
    capacity_scheduler_policy: GUARANTEED_NO_EVICT
  kv_cache_config:
    event_buffer_max_size: 100000
    free_gpu_memory_fraction: 0.8
  cache_transceiver_config:
    backend: NIXL
    kv_transfer_timeout_ms: 60000
  model: m
  trust_remote_code: false
  dtype: auto
  load_format: auto
  max_beam_width: 1
  tensor_parallel_size: 1
  pipeline_parallel_size: 1
  enable_attention_dp: false
  max_batch_size: 16
  max_num_tokens: 16384
  enable_chunked_prefill: true
  guided_decoding_backend: llguidance
  cuda_graph_config: null
engines/moe/aggregated.yaml:
  backend: pytorch
  disable_overlap_scheduler: false
  enable_iter_perf_stats: true
  scheduler_config:
    capacity_scheduler_policy: GUARANTEED_NO_EVICT
  kv_cache_config:
    event_buffer_max_size: 100000
    free_gpu_memory_fraction: 0.7
    dtype: fp8
  model: m
  trust_remote_code: false
  dtype: auto
  load_format: auto
  max_beam_width: 1
  tensor_parallel_size: 8
  pipeline_parallel_size: 1
  enable_attention_dp: true
  moe_expert_parallel_size: 8
  max_seq_len: 32768
  max_batch_size: 64
  max_num_tokens: 4096
  enable_chunked_prefill: true
  guided_decoding_backend: llguidance
  cuda_graph_config:
    max_batch_size: 64
    enable_padding: true
engines/moe/decode.yaml:
  backend: pytorch
  disable_overlap_scheduler: false
  enable_iter_perf_stats: true
  scheduler_config:
    capacity_scheduler_policy: GUARANTEED_NO_EVICT
  kv_cache_config:
    event_buffer_max_size: 100000
    free_gpu_memory_fraction: 0.8
    dtype: fp8
  cache_transceiver_config:
    backend: NIXL
    kv_transfer_timeout_ms: 60000
  model: m
  trust_remote_code: false
  dtype: auto
  load_format: auto
  max_beam_width: 1
  tensor_parallel_size: 8
  pipeline_parallel_size: 1
  enable_attention_dp: true
  moe_expert_parallel_size: 8
  max_seq_len: 32768
  max_batch_size: 128
  max_num_tokens: 1024
  enable_chunked_prefill: true
  guided_decoding_backend: llguidance
  cuda_graph_config:
    max_batch_size: 128
    enable_padding: true
engines/moe/prefill.yaml:
  backend: pytorch
  disable_overlap_scheduler: true
  enable_iter_perf_stats: true
  scheduler_config:
    capacity_scheduler_policy: GUARANTEED_NO_EVICT
  kv_cache_config:
    event_buffer_max_size: 100000
    free_gpu_memory_fraction: 0.5
    dtype: fp8
  cache_transceiver_config:
    backend: NIXL
    kv_transfer_timeout_ms: 60000
  model: m
  trust_remote_code: false
  dtype: auto
  load_format: auto
  max_beam_width: 1
  tensor_parallel_size: 8
  pipeline_parallel_size: 1
  enable_attention_dp: true
  moe_expert_parallel_size: 8
  max_seq_len: 32768
  max_batch_size: 8
  max_num_tokens: 8192
  enable_chunked_prefill: true
  guided_decoding_backend: llguidance
  cuda_graph_config: null
