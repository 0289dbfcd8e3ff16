"""The control calls of `baton apply`: from the command to the leader, and from it to each node."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

import msgspec

from baton.errors import BatonError
from baton.graph.apply.node import NodeApply
from baton.graph.control.operations import Operations
from baton.runtime.control_server import Call


def apply_calls(operations: Operations, node: NodeApply) -> dict[str, Call]:
    methods: dict[str, Callable[..., Any]] = {
        "apply": operations.apply,
        "apply-progress": operations.apply_progress,
        "apply-survey": node.survey,
        "apply-prepare": node.prepare,
        "apply-start": node.start,
        "apply-stop": node.stop,
        "apply-reload": node.reload,
        "apply-commit": node.commit,
        "apply-undone": node.mark_undone,
    }
    return {name: _as_call(method) for name, method in methods.items()}


def _as_call(method: Callable[..., Any]) -> Call:
    """The body holds the method's arguments. A failure is returned, for the leader to word."""
    fields = [field for field in get_type_hints(method).items() if field[0] != "return"]
    body_type = msgspec.defstruct("Arguments", fields)

    async def call(body: dict[str, Any]) -> Mapping[str, Any]:
        try:
            arguments = msgspec.structs.asdict(msgspec.convert(body, body_type))
        except msgspec.ValidationError as error:
            raise BatonError(str(error)) from None
        try:
            outcome = method(**arguments)
            answer = await outcome if inspect.isawaitable(outcome) else outcome
        except BatonError as error:
            return {"failure": str(error)}
        return dict(msgspec.to_builtins(answer or {}))

    return call
