# No request is split: one worker computes the prompt and the answer.
name: agg
model: HuggingFaceTB/SmolLM2-135M-Instruct
frontend: {port: 8000, router-mode: kv}
workers:
  worker: {role: aggregated, replicas: 1}
