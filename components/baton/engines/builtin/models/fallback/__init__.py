"""Runs a decoder that has no native family on its code in `transformers`."""
