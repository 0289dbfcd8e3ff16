"""The built-in engine: paged KV cache and continuous batching in PyTorch."""
