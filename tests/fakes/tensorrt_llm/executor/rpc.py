class RPCError(Exception):
    """It is no RuntimeError."""
