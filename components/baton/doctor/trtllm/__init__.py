"""`baton doctor --engine trtllm`: serves a model, and tries what the adapter assumes."""
