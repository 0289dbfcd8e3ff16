"""What a benchmark or a simulation sends, and when."""
