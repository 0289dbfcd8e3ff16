model: meta-llama/Llama-3.1-70B-Instruct
secrets: [HF_TOKEN]
x-server: &server {gpus: 8, python: /opt/baton/.venv/bin/python}
nodes:
  head: {address: 10.0.0.1, gpus: 0}
  a: {<<: *server, address: 10.0.0.2, ssh: serve@gpu-a}
  b: {<<: *server, address: 10.0.0.3, ssh: serve@gpu-b}
frontend: {node: head, replicas: 2}
gateway: {host: 0.0.0.0, port: 8080, api-key: "${BATON_API_KEY}"}
workers:
  prefill: {role: prefill, node: a, replicas: 4, gpus: 2}
  decode:  {role: decode, node: b, gpus: 8}
