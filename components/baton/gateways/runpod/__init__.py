"""A RunPod serverless worker: `python -m baton.gateways.runpod`."""
