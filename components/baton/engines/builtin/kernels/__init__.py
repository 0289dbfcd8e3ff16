"""Triton kernels. Importing them needs Triton; `layers.torch_backend` is their reference."""
