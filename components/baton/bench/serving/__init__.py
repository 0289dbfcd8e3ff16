"""`baton bench`: sends a workload to OpenAI servers and graphs."""
