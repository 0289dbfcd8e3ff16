"""Rewrites a client's request into one that the frontend takes and passes on whole."""
