"""The engine's side of the contract."""

import logging
import pkgutil
import threading
from collections.abc import Callable
from typing import Protocol

from baton.contract.background import start_thread
from baton.contract.messages import (
    Command,
    EngineFailed,
    EngineInfo,
    EngineSpec,
    Heartbeat,
    OutputBatch,
    Report,
    Shutdown,
)

logger = logging.getLogger(__name__)

Emit = Callable[[OutputBatch | EngineFailed], None]

_HEARTBEAT_SECONDS = 0.25


class StartError(Exception):
    """An engine cannot start, for a reason that its user can act on. Shown with no traceback."""


class Engine(Protocol):
    """What a factory `(options: dict, emit: Emit) -> Engine` returns, loaded and warm.

    `emit` may be called from any thread once `run` or `send` has been; batches arrive in the order
    of the calls. Requests have passed `limits.refusal`, and no two open ones share an id. An engine
    that knows itself lost, and whose `run` may never return, emits `EngineFailed` at any time.

    An engine with threads beside `run`'s may also have `thread_progress() -> dict[str, int]`, which
    says of each by name what `progress` says of the steps, and leaves out those that are idle.
    """

    info: EngineInfo

    def send(self, command: Command) -> None:
        """Take a command from another thread than `run`'s, without waiting for the model."""

    def run(self) -> None:
        """Emit a first load snapshot, then serve until `Shutdown`. An exception is fatal."""

    def progress(self) -> int | None:
        """From any thread: a number that changes with each step, or None while no step is due."""


def host_engine(
    spec: EngineSpec,
    report: Callable[[Report], None],
    on_built: Callable[[Engine], None],
    on_imported: Callable[[], None] = lambda: None,
) -> bool:
    """Build and run an engine on this thread. Return whether it ended cleanly."""
    ended, heart = threading.Event(), None

    def fail(error: BaseException) -> None:
        logger.error("The engine failed", exc_info=error)
        report(EngineFailed(f"{type(error).__name__}: {error}"))

    def stop(error: BaseException) -> None:
        fail(error)
        engine.send(Shutdown())  # the client sends nothing more to an engine that has failed

    try:
        factory = pkgutil.resolve_name(spec.factory)
        on_imported()
        engine: Engine = factory(spec.options, report)
        on_built(engine)
        report(engine.info)
        heart = start_thread("heartbeat", lambda: _send_heartbeats(engine, report, ended), stop)
        engine.run()
    except StartError as error:
        report(EngineFailed(str(error)))
    except BaseException as error:  # even SystemExit: open requests still need their last frame
        fail(error)
    else:
        return True
    finally:
        ended.set()
        if heart is not None:  # or it could be the one to free the engine, after this has returned
            heart.join(_HEARTBEAT_SECONDS * 4)
    return False


def _send_heartbeats(
    engine: Engine, report: Callable[[Report], None], ended: threading.Event
) -> None:
    thread_progress = getattr(engine, "thread_progress", dict)  # an engine may lack the method
    while not ended.wait(_HEARTBEAT_SECONDS):
        report(Heartbeat(engine.progress(), thread_progress()))
