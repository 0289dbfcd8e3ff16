"""Finds what would stop a worker's start on this machine, apart from its model."""

import functools
import json
import os

from baton.errors import BatonError
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.spec.problems import Problems
from baton.runtime.process import ModuleError, module_output
from baton.settings.engine_choice import choose_engine
from baton.settings.resolve import resolve
from baton.worker.health_payload import health_check_request

_PROCESSOR_CHECK = "baton.engines.check_processors"  # a process, since it runs the user's code


def check_starts(plan: LaunchPlan, *, for_this_machine: bool) -> list[str]:
    """Return a warning for each group that needs another machine, for which it may be meant."""
    problems, warnings = Problems(), []
    for launch in {launch.group: launch for launch in plan.launches}.values():
        if launch.worker is None:
            continue
        with problems.noted(f"{plan.graph.group(launch.group).place}: {launch.group}: "):
            if launch.role != "encode":  # which ignores the payload
                health_check_request(launch.worker.settings.health_check_payload)
            if for_this_machine and (lack := _lack_here(plan, launch)):
                warnings.append(f"Warning: {launch.group} cannot start on this machine: {lack}")
            elif for_this_machine:
                _check_here(plan, launch)
    problems.raise_any()
    return warnings


def _lack_here(plan: LaunchPlan, launch: Launch) -> str | None:
    assert launch.worker is not None
    settings = launch.worker.settings
    found = len(launch.placement.gpus) if launch.placement else 0
    if settings.device.startswith("cuda") and found < (launch.gpus or 1):
        return f"--device is {settings.device}, and there are too few GPUs for that"
    try:
        choose_engine(settings, launch.environ(plan.context.environ))
    except BatonError as error:
        return str(error)
    return None


def _check_here(plan: LaunchPlan, launch: Launch) -> None:
    environ = launch.environ(plan.context.environ)
    settings = resolve(launch.argv, environ).settings  # with the engine that this machine has
    if path := settings.dump_config_to:  # the worker makes the folders that are missing
        nearest = next(
            each for each in (path, *path.absolute().parents) if os.access(each, os.F_OK)
        )
        if not os.access(nearest, os.W_OK) or nearest.is_dir() == (nearest == path):
            raise BatonError(f"--dump-config-to: cannot write {path}")
    if settings.logits_processor and launch.role != "encode":
        environ.pop("OMP_NUM_THREADS", None)  # it may differ by group, and changes no import
        if problem := _processor_refusal(settings.logits_processor, tuple(environ.items())):
            raise BatonError(problem)


@functools.cache  # prefill and decode must have the same ones
def _processor_refusal(names: tuple[str, ...], environ: tuple[tuple[str, str], ...]) -> str | None:
    try:
        output = module_output(_PROCESSOR_CHECK, names, dict(environ))
    except ModuleError as cause:
        return f"--logits-processor: its import ended the process: {cause}"
    refusal: str | None = json.loads(output.splitlines()[-1])
    return refusal
