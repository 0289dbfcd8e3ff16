"""Sends a request again after a fault, and leaves out what its client already has."""
