# Two workers of each role. A request goes to the prefill worker that holds most of its prefix,
# unless that one is too busy. See docs/guides/speed.md.
name: disagg_router
model: HuggingFaceTB/SmolLM2-135M-Instruct
frontend: {port: 8000, router-mode: kv}
workers:
  prefill: {role: prefill, replicas: 2}
  decode: {role: decode, replicas: 2}
