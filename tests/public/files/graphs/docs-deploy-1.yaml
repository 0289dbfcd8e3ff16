model: HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  head: {address: 10.0.0.1, gpus: 0}
  a: {address: 10.0.0.2, ssh: me@gpu-a}
  b: {address: 10.0.0.3, ssh: me@gpu-b}
frontend: {node: head}
workers:
  prefill: {role: prefill, node: a}
  decode: {role: decode, node: b}
