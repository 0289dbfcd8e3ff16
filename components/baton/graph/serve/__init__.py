"""`baton serve`: a graph for one model, made from flags."""
