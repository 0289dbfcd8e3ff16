"""`baton render`: a graph as the files that a scheduler takes."""
