"""Draws frames on the terminal, or prints one."""

import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.live import Live

from baton.errors import BatonError
from baton.graph.control.process_table import processes
from baton.runtime.lifecycle import STOP_SIGNALS
from baton.runtime.state import StateDir
from baton.top.history import History
from baton.top.scrape import scrape_all
from baton.top.screen import frame

_PIPE_WIDTH = 130
_WEB_FONTS = re.compile(r"\s*@font-face \{.*?\}", re.DOTALL)  # a viewer would download them


def print_once(state_dir: StateDir, interval: float, svg: Path | None) -> None:
    console = Console(record=True)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    frames = _frames(state_dir, interval, console)
    next(frames)  # a rate needs two scrapes
    console.print(next(frames))
    if svg is not None:
        try:
            picture = _WEB_FONTS.sub("", console.export_svg(title="baton top"))
            svg.write_text(picture, encoding="utf-8")
        except OSError as error:
            raise BatonError(f"cannot write {svg}: {error.strerror}") from None


def watch(state_dir: StateDir, interval: float) -> None:
    """Until Ctrl-C, or the end of the graph."""
    for number in STOP_SIGNALS:  # they raise KeyboardInterrupt, so the terminal is restored
        signal.signal(number, signal.default_int_handler)
    console = Console()
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for screen in _frames(state_dir, interval, console):
                live.update(screen, refresh=True)
    except KeyboardInterrupt:
        pass


def _frames(state_dir: StateDir, interval: float, console: Console) -> Iterator[RenderableType]:
    history = History()
    while members := processes(state_dir):
        metrics = history.add(members, scrape_all(members))
        yield frame(metrics, console.width, console.options.ascii_only)
        time.sleep(interval)
    raise BatonError("the graph has stopped")
