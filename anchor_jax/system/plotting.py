"""Figures, for those who have installed matplotlib."""

from pathlib import Path
from typing import TYPE_CHECKING

from anchor_jax.system import staging, terminal

if TYPE_CHECKING:  # It is optional, and slow to import.
    from matplotlib.figure import Figure


def figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("plots need matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def save(figure: "Figure", path: Path) -> None:
    with staging.replacing(path) as staged:
        figure.savefig(staged, format=path.suffix[1:].lower())


def as_text(text: str) -> str:
    """Or matplotlib would read what lies between two dollar signs as mathematics."""
    return terminal.plain(text).replace("$", r"\$")


def check_can_save(path: Path) -> None:
    """Call before the long run whose results the plot will show."""
    kinds = figure(1, 1).canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise ValueError(f"cannot plot to {path}: end its name in .png, .svg or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)
