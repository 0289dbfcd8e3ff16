"""Read the lists in tests/public."""

from pathlib import Path

PUBLIC = Path(__file__).parents[1] / "public"


def listed(name):
    """The lines of a list, without its comments and empty lines."""
    lines = (PUBLIC / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]
