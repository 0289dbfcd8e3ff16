"""The numbers of rows that a step on a GPU is padded to.

There are few enough for the warm-up to try each one, and to capture CUDA graphs for the small ones.
"""

from baton.arithmetic import ceil_div, next_power_of_2


def padded_size(num_rows: int) -> int:
    if num_rows <= 8:
        return next_power_of_2(num_rows)
    step = 8 if num_rows <= 64 else min(max(next_power_of_2(num_rows) // 16, 16), 128)
    return ceil_div(num_rows, step) * step


def padded_sizes(max_rows: int) -> list[int]:
    """Every size that up to `max_rows` rows are padded to, in rising order."""
    sizes = [1]
    while sizes[-1] < max_rows:
        sizes.append(padded_size(sizes[-1] + 1))
    return sizes
