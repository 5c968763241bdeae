"""A row of panels in the project's one style."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def fitted(text: str, width: int) -> str:
    """On at most three lines, with the middle of a very long text left out."""
    if len(text) > 3 * width - 3:
        text = f"{text[: 2 * width - 4]}…{text[-width:]}"
    return "\n".join(textwrap.fill(line, width) for line in text.split("\n"))


def colour(number: int) -> str:
    """matplotlib's ten, then ten darker ones, so that a leaderboard's arms can be told apart."""
    from matplotlib.colors import to_hex, to_rgb

    shade = 0.5 if number // 10 % 2 else 1.0
    red, green, blue = (shade * part for part in to_rgb(f"C{number}"))
    return to_hex((red, green, blue))


def add_legend(figure: Any) -> None:
    """One for all the panels, below them, where it covers no data. matplotlib's own would leave out
    a label that starts with an underscore."""
    unnamed = re.compile(r"_child\d+|_container\d+|_nolegend_")
    named: dict[str, Any] = {}
    for ax in figure.axes:
        for artist in (*ax.lines, *ax.collections, *ax.patches, *ax.containers):
            if artist.get_label() and not unnamed.fullmatch(artist.get_label()):
                named.setdefault(artist.get_label(), artist)
    if named:
        labels = [fitted(label, 40) for label in named]
        widest = max(len(line) for label in labels for line in label.split("\n"))
        columns = max(1, int(10 * figure.get_figwidth() / (widest + 8)))  # 10 characters an inch
        legend = figure.legend(
            named.values(),
            ["label"] * len(named),
            loc="outside lower center",
            ncols=columns,
            frameon=False,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
        # The figure grows, or a long legend would squeeze the panels and cut off their labels.
        inches = legend.get_window_extent().height / figure.dpi
        figure.set_figheight(figure.get_figheight() + inches)


def keep_as_text(ax: Any, characters: int) -> None:
    """Users' labels reach titles and ticks, where a pair of dollar signs would be a formula."""
    for text in (ax.title, ax.xaxis.label, ax.yaxis.label):
        text.set(text=fitted(text.get_text(), characters), parse_math=False)
    for text in (*ax.get_xticklabels(), *ax.get_yticklabels()):
        if not text.get_text().startswith(r"$\mathdefault"):  # matplotlib's own powers of ten
            text.set_parse_math(False)


@contextmanager
def panels(
    path: str | Path,
    count: int,
    columns: int = 3,
    also_pdf: bool = False,
    inches: tuple[float, float] | None = None,
) -> Iterator[list[Any]]:
    """Gives the axes, then writes the PNG. Needs no display. `inches` is a panel's size."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = min(count, columns)
    rows = -(-count // columns)
    # Inches. Smaller panels keep their text readable when a paper scales them to its page.
    width, height, dpi = (3.3, 3.1, 150) if also_pdf else (4.4, 3.6, 110)
    width, height = inches or (width, height)
    figure = Figure(figsize=(width * max(1.36, columns), height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    yield axes
    for ax in axes:
        if not ax.images:
            ax.grid(alpha=0.25)
            ax.spines[["top", "right"]].set_visible(False)
        keep_as_text(ax, round(10 * width))
    add_legend(figure)
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(path, dpi=dpi, format=None if path.suffix in (".pdf", ".svg") else "png")
        if also_pdf:
            figure.savefig(path.with_suffix(".pdf"), metadata={"CreationDate": None})
    print(f"plot: {path}")


def doubling_axis(ax: Any, values: Sequence[float]) -> None:
    """A logarithmic x axis with a tick at each value."""
    ax.set_xscale("log")
    ax.set_xticks(values, [f"{value:g}" for value in values])
    ax.set_xticks([], minor=True)
