"""`baton bench engine`: the built-in engine alone, with no HTTP."""
