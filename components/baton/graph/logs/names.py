"""Which processes a name stands for: a process, a group or a role."""

import contextlib
from collections.abc import Collection

from baton.errors import BatonError
from baton.graph.apply.messages import slot_of
from baton.graph.control.process_table import processes
from baton.graph.logs.entries import SUPERVISOR, read_groups
from baton.graph.plan.open_gateways import open_gateway_name
from baton.runtime.state import StateDir


class ProcessNames:
    """A role has the workers that started in it, and those that have moved into it since."""

    def __init__(self, state_dir: StateDir) -> None:
        self._state_dir = state_dir
        self._groups = read_groups(state_dir)

    def check(self, name: str, logged: Collection[str]) -> None:
        """`logged` has the processes that have a line in the log."""
        known = {*self._groups, SUPERVISOR}.union(*self._aliases(logged).values())
        known.update(group.role for group in self._groups.values())
        if name not in known:
            listed = ", ".join(sorted(known))
            raise BatonError(f"there is no process, group or role {name!r}; there are: {listed}")

    def select(self, name: str, logged: Collection[str]) -> set[str]:
        named = {process for process, names in self._aliases(logged).items() if name in names}
        # The gateway on a frontend's port logs the requests that this frontend refuses.
        return named | set(map(open_gateway_name, named))

    def _aliases(self, logged: Collection[str]) -> dict[str, set[str]]:
        aliases = {process: {process, process.partition("@")[0]} for process in logged}
        for name, group in self._groups.items():
            added = [each for each in logged if _is_replica(each, name)]  # by a scale or an apply
            for process in (*group.processes, *added):
                aliases.setdefault(process, {process}).update((name, group.role))
        with contextlib.suppress(OSError, BatonError):
            for member in processes(self._state_dir, refresh=False):
                if member.group:  # a process that was started by hand has its own output
                    aliases.setdefault(member.name, {member.name}).update(
                        (member.group, member.role)
                    )
        return aliases


def _is_replica(process: str, group: str) -> bool:
    prefix, _, number = slot_of(process).rpartition("-")
    return prefix == group and number.isdecimal()
