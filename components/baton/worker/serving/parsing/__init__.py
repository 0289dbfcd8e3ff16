"""Shapes a worker's outputs so that the frontend's parsers read them rightly."""
