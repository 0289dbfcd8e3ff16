"""Graph files, and the supervisor that runs one. See docs/reference/graph.md."""
