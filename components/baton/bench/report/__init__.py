"""Measured results as figures, tables, plots and JSON files."""
