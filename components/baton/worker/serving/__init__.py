"""A request's path through a worker. It begins at `Handler.generate` in `handlers`."""
