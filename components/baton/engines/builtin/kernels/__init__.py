"""Triton kernels. Importing them needs Triton; `model.plain_ops` is their reference."""
