"""Flags, environment variables and engine files. Loads no engine and no Dynamo runtime."""
