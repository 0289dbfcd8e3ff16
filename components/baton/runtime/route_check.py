"""A request that shows which workers the router picks, and that no engine ever sees."""

# Sent in `nvext.annotations`. Workers answer it with no tokens and count nothing.
ROUTE_CHECK = "baton-route-check"
