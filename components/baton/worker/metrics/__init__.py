"""What a worker reports: Prometheus series, and the events that Dynamo's router reads."""
