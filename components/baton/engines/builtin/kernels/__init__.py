"""The GPU's kernels, which need Triton to be imported. Those of the CPU are in `cpu`."""
