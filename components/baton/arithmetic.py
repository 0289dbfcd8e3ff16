"""Integer arithmetic that Python has no name for."""


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def next_power_of_2(number: int) -> int:
    """The least power of two that is at least `number`. Triton's own is slow to call."""
    return 1 << (number - 1).bit_length()
