"""The error that users see."""


class BatonError(Exception):
    """Says what was wrong, where, and what to do. Commands print it without a traceback."""
