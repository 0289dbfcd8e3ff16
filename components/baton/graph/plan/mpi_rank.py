"""Run with `VARIABLE COMMAND...`: applies the setup in VARIABLE, then runs one MPI rank."""

import json
import os
import signal
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from baton.errors import BatonError
from baton.runtime.binding import node_variables
from baton.runtime.lifecycle import exit_status

SETUP_PREFIX = "BATON_RANK_SETUP_"


@dataclass(frozen=True)
class RankSetup:
    node: str
    address: str
    variables: dict[str, str]
    undo: dict[str, tuple[str, str | None]]  # the first node's own value, and the one it replaced
    workdir: str | None = None

    def encode(self) -> str:
        return json.dumps(asdict(self))


def _run() -> None:
    variable, *command = sys.argv[1:]
    setup = RankSetup(**json.loads(os.environ[variable]))
    try:
        environ = _environment(setup)
        _exec(command, environ, setup.workdir)
    except BatonError as error:
        raise BatonError(f"{setup.node}: {error}") from None


def _environment(setup: RankSetup) -> dict[str, str]:
    restored = {
        name: replaced
        for name, (value, replaced) in setup.undo.items()
        if os.environ.get(name) == value
    }
    environ = {
        name: value
        for name, value in {**os.environ, **restored, **setup.variables}.items()
        if value is not None and not name.startswith(SETUP_PREFIX)
    }
    if not environ.get("UCX_NET_DEVICES"):
        environ["UCX_NET_DEVICES"] = node_variables(setup.address)["UCX_NET_DEVICES"]
    # TensorRT-LLM's launcher is installed beside this interpreter, and runs `python3` by name.
    environ["PATH"] = f"{Path(sys.executable).parent}:{environ.get('PATH', os.defpath)}"
    return environ


def _exec(command: list[str], environ: dict[str, str], workdir: str | None) -> None:
    try:
        os.chdir(Path(workdir or ".").expanduser())
    except OSError as error:
        raise BatonError(f"cannot enter {workdir}: {error.strerror}") from None
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell script must not
    try:
        os.execvpe(command[0], command, environ)
    except OSError as error:
        raise BatonError(f"cannot run {command[0]}: {error.strerror}") from None


if __name__ == "__main__":
    sys.exit(exit_status(_run))
