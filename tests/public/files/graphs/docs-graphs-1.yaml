name: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
frontend: {port: 8000, router-mode: kv}
x-batches: &batches {max-num-tokens: 2048}
workers:
  prefill: {role: prefill, replicas: 2, args: *batches}
  decode:  {role: decode, args: {<<: *batches, max-batch-size: 64}, env: {DYN_LOG: info}}
