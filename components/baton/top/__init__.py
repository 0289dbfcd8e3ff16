"""`baton top`: scrape a graph, work out rates and warnings, and draw them."""
