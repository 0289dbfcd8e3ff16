model: meta-llama/Llama-3.1-8B-Instruct
secrets:
  HF_TOKEN: {name: hub, key: token}   # the Kubernetes Secret; `secrets: [HF_TOKEN]` also works
workers:
  worker: {role: aggregated, env: {TRACE_PASSWORD: "${TRACE_PASSWORD}"}}
