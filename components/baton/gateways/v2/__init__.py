"""The routes under /v2: Triton's generate extension and KServe's inference protocol."""
