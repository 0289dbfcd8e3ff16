"""Engine arguments: TensorRT-LLM's keywords in files and overrides, and what each engine gets."""
