"""The balancer: it moves workers between prefill and decode as the traffic changes."""
