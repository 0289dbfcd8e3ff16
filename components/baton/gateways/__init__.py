"""What stands in front of a frontend: an API key and TLS, Triton and KServe, and RunPod."""
