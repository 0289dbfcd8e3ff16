# Two models behind one port, each with its own pair of workers. A request's `model` chooses.
name: two_models
model: HuggingFaceTB/SmolLM2-135M-Instruct
frontend: {port: 8000, router-mode: kv}
workers:
  small-prefill: {role: prefill}
  small-decode: {role: decode}
  large-prefill: {role: prefill, model: HuggingFaceTB/SmolLM2-360M-Instruct}
  large-decode: {role: decode, model: HuggingFaceTB/SmolLM2-360M-Instruct}
