"""A worker's role: its registration with Dynamo, and changes of role while it runs."""
