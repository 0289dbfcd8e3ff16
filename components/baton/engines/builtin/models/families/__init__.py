"""The native model families, one file each."""
