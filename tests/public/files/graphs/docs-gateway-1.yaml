model: HuggingFaceTB/SmolLM2-135M-Instruct
gateway: {port: 8080}
workers:
  prefill: {role: prefill}
  decode: {role: decode}
