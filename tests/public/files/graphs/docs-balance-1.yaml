model: HuggingFaceTB/SmolLM2-135M-Instruct
balance: {ttft: 2s, itl: 100ms, min-prefill: 1, min-decode: 1}
workers:
  prefill: {role: prefill, replicas: 2}
  decode: {role: decode, replicas: 1}
