"""A Dynamo worker in front of an engine. See docs/architecture.md."""
