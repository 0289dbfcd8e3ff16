"""TensorRT-LLM behind the engine contract. See docs/reference/trtllm.md."""
