"""How commands and other nodes find a running supervisor, and what they can ask of it."""
