"""The Python API: `baton.LLM` and `baton.serve`."""
