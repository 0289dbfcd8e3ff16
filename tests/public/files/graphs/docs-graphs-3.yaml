model: deepseek-ai/DeepSeek-V3
nodes: {a: {gpus: 8}, b: {gpus: 8}}
workers:
  worker: {role: aggregated, nodes: [a, b], nodes-per-worker: 2, gpus: 16}
