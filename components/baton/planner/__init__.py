"""`baton plan`: a simulation of many workers, with the real scheduler and balancer policy."""
