"""Structured output: the masks of the tokens that a guide allows."""
