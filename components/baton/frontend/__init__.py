"""Dynamo's HTTP server and router, started with Baton's defaults."""
