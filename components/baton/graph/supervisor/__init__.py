"""Starts the processes of one node, keeps them running, and stops them in order."""
