"""The `baton` command: argument parsing and printing only."""
