"""Baton serves a language model with prefill and decode on separate workers."""
