"""Runs a scheduled step on a device."""
