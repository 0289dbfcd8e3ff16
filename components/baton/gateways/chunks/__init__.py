"""Corrections to the chunks of an answer. A whole answer is treated as one chunk."""
