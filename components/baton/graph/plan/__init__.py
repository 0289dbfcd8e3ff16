"""From a graph to its processes: their commands, variables, ports and GPUs. Starts nothing."""
