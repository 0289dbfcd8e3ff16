"""One file for each model family, and what loads them."""
