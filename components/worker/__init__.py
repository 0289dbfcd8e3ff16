"""`python -m worker`: one Baton worker."""
