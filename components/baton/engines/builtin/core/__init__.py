"""The scheduler and its state. Nothing here holds a tensor or reads a clock."""
