"""Chooses the graph that `baton serve` runs on this machine."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from baton.errors import BatonError
from baton.gateways.settings import API_KEY_VARIABLE
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import LaunchPlan, make_plan
from baton.graph.serve.document import graph_text
from baton.graph.serve.settings import ServeSettings
from baton.graph.spec.loader import parse_graph
from baton.settings.schema.command_line import split

_SPLIT = {"prefill": "prefill", "decode": "decode"}
_UNSPLIT = {"worker": "aggregated"}
# No such file exists. Its folder is the current one, where the flags' relative paths begin.
_PATH = Path("baton serve")
_PLACE = re.compile(rf"{_PATH}(:[0-9]+)?: (({'|'.join(_SPLIT | _UNSPLIT)}): )?")


class Choice(NamedTuple):
    plan: LaunchPlan
    description: str


def choose_graph(
    argv: Sequence[str], settings: ServeSettings, hardware: Hardware, environ: Mapping[str, str]
) -> Choice:
    """`settings` are those of `argv`."""
    if ("--api-key", "") in split(ServeSettings, argv):  # as from a variable that is not set
        raise BatonError("--api-key is empty; give a key, or leave the flag out to ask for none")
    if settings.api_key:
        environ = {**environ, API_KEY_VARIABLE: settings.api_key}

    def plan_of(roles: Mapping[str, str], dry_run: bool) -> LaunchPlan:
        try:
            graph = parse_graph(graph_text(argv, settings, roles), _PATH, environ)
            return make_plan(graph, hardware, environ, dry_run=dry_run)
        except BatonError as error:  # the user wrote flags, and has seen no lines or groups
            lines = _PLACE.sub("", str(error)).splitlines()
            raise BatonError("\n".join(dict.fromkeys(lines))) from None

    is_split, reason = _should_split(settings, plan_of(_UNSPLIT, dry_run=True), len(hardware.gpus))
    count = settings.replicas or 1
    kinds = f"prefill and {count} decode" if is_split else "aggregated"
    return Choice(
        plan_of(_SPLIT if is_split else _UNSPLIT, settings.dry_run),
        f"{count} {kinds} worker{'s' if count > 1 else ''}, {reason}",
    )


def _should_split(settings: ServeSettings, unsplit: LaunchPlan, num_gpus: int) -> tuple[bool, str]:
    if settings.split is not None:
        return settings.split, f"as --{'' if settings.split else 'no-'}split asks"
    if settings.replicas:
        return False, "as asked; --split runs as many of each role"
    worker = next(launch for launch in unsplit.launches if launch.worker)
    needed = len(worker.placement.gpus) if worker.placement else 0
    if not needed or ":" in settings.device or num_gpus < 2 * needed:
        devices = "GPUs" if needed > 1 else "GPU" if needed else "CPU"
        return False, f"since two would take turns on the {devices}; --split runs two all the same"
    return True, f"on {2 * needed} of the {num_gpus} GPUs; --no-split runs one on {needed}"
