"""When handoffs count as slow, which a worker's log and `baton top` must agree on. Pure."""

# Both must hold: a small pull is all latency, and a large one takes long on any link.
SLOW_BYTES_PER_SECOND = 1e9
SLOW_PULL_SECONDS = 0.1
ADVICE = "Check UCX_TLS and UCX_NET_DEVICES, or run `baton doctor`."


def are_pulls_slow(count: float, num_bytes: float, seconds: float) -> bool:
    """`num_bytes` and `seconds` are the sums over `count` pulls. An engine may not know sizes."""
    if not count or seconds / count < SLOW_PULL_SECONDS:
        return False
    return 0 < num_bytes / seconds < SLOW_BYTES_PER_SECOND
