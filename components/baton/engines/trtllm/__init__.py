"""TensorRT-LLM behind the engine contract. See docs/trtllm.md."""
