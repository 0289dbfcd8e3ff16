"""`baton bench --verify`: whether a server gives the same answer however a request is run."""
