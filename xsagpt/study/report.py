"""The files of a report."""

import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path

from xsagpt.study import description, figures, formats, page
from xsagpt.study.comparison import Comparison
from xsagpt.study.scaling import find_series
from xsagpt.study.summary import summary
from xsagpt.system.console import literal
from xsagpt.system.files import save_json, write_atomic

CAPTION = (
    "Losses are in nats per token, and a difference is the arm's minus the baseline's, so a "
    "negative one is a gain. A ± is a 95% interval, not corrected for the number of comparisons. "
    "A verdict rests on the arm's first row and on any skills. Rows at equal time or parameters "
    "are estimates."
)


class Report:
    def __init__(self, comparisons: list[Comparison], axis: str) -> None:
        """The comparisons have their verdicts."""
        self.comparisons, self.axis = comparisons, axis
        self.series = find_series(comparisons)
        # The paragraphs that are printed first.
        self.opening: Callable[[page.Spell], list[str]] = partial(page.short, comparisons)
        self.closing = ""  # a line to print below them
        self.diff = ""  # of an edit

    def notes(self, spell: page.Spell = str) -> str:
        return "\n".join(f"- {spell(f'{c.name}: {n}')}" for c in self.comparisons for n in c.notes)

    def paragraph(self, spell: page.Spell = str) -> str:
        """What a command prints, and report.md begins with."""
        last = [*map(page.scale, self.series), self.closing]
        return "\n\n".join(filter(None, [*self.opening(spell), *map(spell, last)]))

    def markdown(self, title: str, pictures: list[str]) -> str:
        parts = [f"# {literal(title)}", self.paragraph(literal)]
        if self.closing:  # a verdict, whose opening gives no reasons
            parts += [literal(page.answer(c)) for c in self.comparisons]
        if notes := self.notes(literal):
            parts += ["## Notes", notes]
        if self.diff:
            parts += ["## The edit", textwrap.indent(self.diff, "    ", lambda _: True)]
        if rows := page.shown(page.rows_of(self.comparisons, brief=False), literal):
            trained = page.shown(description.of_baselines(self.comparisons), literal)
            parts += ["## All measurements", rows, CAPTION, "## What was trained", trained]
        return "\n\n".join([*parts, *(f"![{name}]({name})" for name in pictures)]) + "\n"

    def write(self, folder: Path, title: str, json: str | None = None) -> None:
        summaries = [summary(c) for c in self.comparisons]
        pages = {
            "report.md": self.markdown(title, figures.draw(self.comparisons, self.series, folder)),
            "report.csv": formats.as_csv(summaries),
            "report.tex": formats.as_latex(page.rows_of(self.comparisons, brief=False)),
        }
        for name, text in pages.items():
            write_atomic(folder / name, text.encode())
        result = {
            "format": 1,
            "compare": self.axis,
            "baseline": self.comparisons[0].baseline,
            "comparisons": summaries,
            "scaling": [each.summary() | {"sentence": page.scale(each)} for each in self.series],
            "paragraph": self.paragraph(),
        }
        save_json(json or folder / "report.json", result)
