# Every request is split: one worker computes the prompt, the other pulls its KV cache and decodes.
name: disagg
model: HuggingFaceTB/SmolLM2-135M-Instruct
frontend: {port: 8000, router-mode: kv}
workers:
  prefill: {role: prefill, replicas: 1}
  decode: {role: decode, replicas: 1}
