"""Puts new weights into a model that is running."""
