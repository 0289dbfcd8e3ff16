"""Starts every node of a graph from one terminal."""
