"""Gives a running worker another role. The worker decides whether it may: see docs/roles.md."""

import time
from typing import NamedTuple

from baton.errors import BatonError
from baton.graph.control.nodes import current_nodes
from baton.graph.control.process_table import processes
from baton.runtime.control import call_worker, control_token
from baton.runtime.state import StateDir


class RoleChange(NamedTuple):
    previous: str  # the same as `role` if there was nothing to do
    role: str
    seconds: float


def change_role(state_dir: StateDir, name: str, role: str) -> RoleChange:
    """Return once the worker has left its old role. Raise `BatonError` with a refusal's reason."""
    began = time.monotonic()
    workers = {member.name: member for member in processes(state_dir) if member.is_worker}
    if name not in workers:
        known = ", ".join(workers) or "none"
        raise BatonError(f"there is no worker {name!r}; there are: {known}")
    if role != workers[name].role and any(
        node.stand_in == name for node in current_nodes(state_dir)
    ):
        raise BatonError(f"{name} only stands in for a worker that `baton restart` is replacing")
    answer = call_worker(workers[name], control_token(state_dir), "role", {"role": role})
    return RoleChange(answer["previous"], answer["role"], time.monotonic() - began)
