"""Whether the host caches of this machine's workers fit into its memory together."""

from collections.abc import Sequence

from baton.graph.plan.context import PlanContext
from baton.graph.plan.launch import Launch
from baton.graph.spec.problems import Problems


def check_host_caches(context: PlanContext, launches: Sequence[Launch], problems: Problems) -> None:
    """Each worker checks only its own cache, so together they could still exhaust the machine."""
    if context.hardware is None or context.hardware.memory_bytes is None:
        return
    by_group: dict[str, float] = {}
    for launch in launches:
        nodes = launch.nodes or (None,)
        if size := launch.host_cache_gb * sum(map(context.shares_machine, nodes)) / len(nodes):
            by_group[launch.group] = by_group.get(launch.group, 0) + size
    total, memory = sum(by_group.values()), context.hardware.memory_bytes / 2**30
    if total > memory:
        largest = max(by_group, key=lambda group: by_group[group])
        shares = ", ".join(f"{size:g} for {group}" for group, size in by_group.items())
        problems.append(
            f"{context.graph.place('workers', largest, 'args', 'host-cache-gb')}: the host caches "
            f"on {context.describe(context.node_name)} add up to {total:g} GiB ({shares}), but it "
            f"has {memory:.1f} GiB of memory; lower `host-cache-gb` or an engine file's "
            "`kv_cache_config.host_cache_size`, or run fewer workers there"
        )
