"""Other doors to the same frontend: an API key and TLS, Triton and KServe, and RunPod."""
