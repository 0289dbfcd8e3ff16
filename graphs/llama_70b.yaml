# Llama-3.1-70B on one machine with eight H100s, with another size on each side of the handoff.
# The weights are quantized to FP8 as they load, so that two cards hold them with room for a cache.
# It needs etcd, and HF_TOKEN for the gated model. See docs/guides/models.md.
name: llama_70b
model: meta-llama/Llama-3.1-70B-Instruct
secrets: [HF_TOKEN]
nodes:
  server: {address: 127.0.0.1, gpus: 8}
frontend: {port: 8000, router-mode: kv}
x-engine: &engine {engine: builtin, quantization: fp8, max-seq-len: 32768}
workers:
  prefill: {role: prefill, replicas: 2, gpus: 2, args: *engine}
  decode: {role: decode, replicas: 1, gpus: 4, args: *engine}
