"""The fake's machinery. None of these names exists in TensorRT-LLM."""
