# Three machines: one for the frontend and etcd, and one for each role. See docs/guides/deploy.md.
# Set HEAD_ADDRESS, PREFILL_ADDRESS and DECODE_ADDRESS. Without them, all three are this machine.
name: multinode
model: HuggingFaceTB/SmolLM2-135M-Instruct
secrets: [HF_TOKEN]
nodes:
  head: {address: "${HEAD_ADDRESS:-127.0.0.1}", gpus: 0}
  prefill: {address: "${PREFILL_ADDRESS:-127.0.0.1}"}
  decode: {address: "${DECODE_ADDRESS:-127.0.0.1}"}
discovery:
  etcd: {node: head, port: "${ETCD_PORT:-2379}"}
frontend: {node: head, port: 8000, router-mode: kv}
workers:
  prefill: {role: prefill, node: prefill, replicas: 1}
  decode: {role: decode, node: decode, replicas: 1}
