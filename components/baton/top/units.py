"""Numbers in a few characters."""

ABSENT = "-"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def format_count(value: float) -> str:
    if value >= 9999.5:
        return f"{value / 1000:.0f}k"
    return f"{value:.{1 if 0 < value < 10 else 0}f}"


def format_speed(bytes_per_second: float) -> str:
    if bytes_per_second >= 1e9:
        return f"{format_count(bytes_per_second / 1e9)} GB/s"
    return f"{format_count(bytes_per_second / 1e6)} MB/s"


def format_share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else ABSENT
