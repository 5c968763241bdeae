"""A row of panels in the project's one style."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def panels(path: str | Path, count: int, columns: int = 3) -> Iterator[list[Any]]:
    """Gives the axes, then writes the PNG. Needs no display."""
    from matplotlib.figure import Figure

    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(6, 4.4 * columns), 3.6 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    yield axes
    for ax in axes:
        if not ax.images:
            ax.grid(alpha=0.25)
            ax.spines[["top", "right"]].set_visible(False)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(frameon=False, fontsize=8)
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110, format=None if path.suffix in (".pdf", ".svg") else "png")
    print(f"plot: {path}")


def doubling_axis(ax: Any, values: Sequence[float]) -> None:
    """A logarithmic x axis with a tick at each value."""
    ax.set_xscale("log")
    ax.set_xticks(values, [f"{value:g}" for value in values])
    ax.set_xticks([], minor=True)
