"""Benchmarks: workloads, a load generator, and reports."""
