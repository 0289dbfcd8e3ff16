"""The log files of a graph: the supervisor writes them, and `baton logs` reads them."""
