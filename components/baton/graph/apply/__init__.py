"""`baton apply`: makes a running graph match its file."""
