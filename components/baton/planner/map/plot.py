"""The map as a picture, with a panel for each model. Needs the `plot` extra."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes

from baton.bench.report.plot import saved_figure
from baton.planner.map.cell import Cell

_FULL_COLOUR = 1.0  # in doublings of the rate
_KEY = "Under each verdict: split / unsplit, in requests a second for each GPU"


def write_plot(path: Path, title: str, cells: Sequence[Cell], limit: str, label: str) -> None:
    """`limit` is the field of the limits that differs between the rows."""
    models = list(dict.fromkeys(cell.model for cell in cells))
    lengths = sorted({cell.prompt_tokens for cell in cells})
    values = sorted({getattr(cell.limits, limit) for cell in cells})
    with saved_figure(path, title) as figure:
        height = 1.5 + len(models) * (1 + 0.6 * len(values))
        figure.set_size_inches(max(11, 1.5 * len(lengths)), height)
        figure.supxlabel(_KEY, fontsize="medium")
        for axes, model in zip(
            figure.subplots(len(models), squeeze=False).flat, models, strict=True
        ):
            grid = {
                (values.index(getattr(cell.limits, limit)), lengths.index(cell.prompt_tokens)): cell
                for cell in cells
                if cell.model == model
            }
            _draw(axes, [[grid[y, x] for x in range(len(lengths))] for y in range(len(values))])
            axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
            axes.set_yticks(range(len(values)), [f"{value:,g}" for value in values])
            axes.set(title=f"Simulated: {model}", xlabel="prompt tokens", ylabel=f"{label}, ms")


def _draw(axes: Axes, rows: list[list[Cell]]) -> None:
    shades = [[_shade(cell) for cell in row] for row in rows]
    # The darkest colours are left out, so that black text can be read on all.
    limit = 1.6 * _FULL_COLOUR
    axes.imshow(shades, cmap="PuOr_r", vmin=-limit, vmax=limit, origin="lower", aspect="auto")
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            axes.text(x, y, cell.verdict, ha="center", va="bottom", weight="bold")
            rates = " / ".join(f"{rate:.3g}" for rate in cell.rates)
            axes.text(x, y - 0.06, rates, ha="center", va="top", size="small")


def _shade(cell: Cell) -> float:
    """Above 0 where splitting wins."""
    if cell.winner in ("tie", "neither"):
        return 0
    low, high = sorted(cell.rates)
    depth = min(math.log2(high / low), _FULL_COLOUR) if low else _FULL_COLOUR
    return depth if cell.winner == "split" else -depth
