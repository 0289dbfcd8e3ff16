"""Empty the prefix cache of a running graph's workers."""

import argparse

from baton.errors import BatonError
from baton.graph.control.process_table import processes, running_state_dir
from baton.runtime.control import call_worker, control_token
from baton.runtime.members import Member, models_of

# A cache that cannot be cleared now may serve again, so it must be reported.
_SERVING = ("ready", "unlisted", "frozen", "unreachable")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a worker, a group, a role or a model (default: every worker that serves)"
    parser.add_argument("names", nargs="*", metavar="NAME", help=text)


def run(arguments: argparse.Namespace) -> None:
    state_dir = running_state_dir(arguments.state_dir)
    workers = [member for member in processes(state_dir) if member.is_worker]
    token, refusals = control_token(state_dir), []
    for worker in _chosen(workers, arguments.names):
        if worker.state == "frozen":  # a call would only wait for its time limit
            refusals.append(f"{worker.name} is frozen, and takes no calls")
            continue
        try:
            answer = call_worker(worker, token, "clear-cache")
        except BatonError as error:
            refusals.append(str(error))
            continue
        held = f"; {answer['held_blocks']} in use stay" if answer["held_blocks"] else ""
        print(f"{worker.name}: cleared {answer['evicted_blocks']} blocks{held}")
    if refusals:
        raise BatonError("\n".join(refusals))


def _chosen(workers: list[Member], names: list[str]) -> list[Member]:
    def names_of(worker: Member) -> set[str | None]:
        model = None if worker.role == "encode" else worker.model  # it has no prefix cache
        return {worker.name, worker.name.rpartition("-")[0], worker.role, model}

    if not names:
        with_cache = [worker for worker in workers if worker.role != "encode"]
        if serving := [worker for worker in with_cache if worker.state in _SERVING]:
            return serving
        raise BatonError("no worker is serving; see `baton ps`")
    for name in names:
        if not any(name in names_of(worker) for worker in workers):
            known = ", ".join(worker.name for worker in workers)
            if len(models := models_of(workers)) > 1:
                known += f"; their models are: {', '.join(models)}"
            raise BatonError(f"there is no worker {name!r}; there are: {known}")
    return [worker for worker in workers if names_of(worker).intersection(names)]
