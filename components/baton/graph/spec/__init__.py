"""What a graph file may say, and how it is read into a `Graph`."""
