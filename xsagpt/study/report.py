"""From runs to a report, and its files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from xsagpt.console import literal, table
from xsagpt.files import save_json, write_atomic
from xsagpt.study import figures, sentences, tables
from xsagpt.study.comparison import compare, same_batches
from xsagpt.study.results import Run
from xsagpt.study.scaling import find_series


class Report:
    def __init__(self, runs: list[Run], axis: str, baseline: str) -> None:
        self.axis, self.baseline = axis, baseline
        self.comparisons = compare(runs, axis, baseline)
        self.summaries = [
            c.summary() | {"sentence": sentences.verdict(c)} for c in self.comparisons
        ]
        self.series = find_series(self.comparisons)
        self.tables = tables.tables(self.comparisons, self.summaries)

    def method(self) -> str:
        pairs = [pair for c in self.comparisons for pair in c.pairs]
        paired = sum(same_batches(a, b) and a.hashes.keys() == b.hashes.keys() for a, b in pairs)
        return (
            f"Final validation loss against {self.axis}={self.baseline}; lower is better. An "
            f"interval stands alone; the verdicts allow for {len(self.comparisons)} comparison(s) "
            f"(Holm, 5%).\n{paired} of {len(pairs)} pairs saw the same batch at every step."
        )

    def text(self, spell: Callable[[str], str] = str) -> str:
        parts = [spell(self.method())]
        for rows in self.tables:
            header, *body = [[spell(str(cell)) for cell in row] for row in rows]
            parts.append(table(header, body))
        notes = [f"{c.name}: {note}" for c in self.comparisons for note in c.notes]
        parts.append("\n".join(f"- {spell(note)}" for note in notes))
        parts += [spell(summary["sentence"]) for summary in self.summaries]
        parts += [spell(sentences.scale(series)) for series in self.series]
        return "\n\n".join(filter(None, parts))

    def write(self, folder: Path, title: str, json: str | None = None, **more: Any) -> list[Path]:
        """Returns the plots. `more` is added to report.json."""
        names = figures.draw(self.comparisons, self.series, folder)
        images = "".join(f"\n![{name}]({name})\n" for name in names)
        pages = {
            "report.md": f"# {literal(title)}\n\n{self.text(literal)}\n{images}",
            "report.csv": tables.as_csv(self.comparisons, self.summaries),
            "report.tex": tables.as_latex(self.tables),
        }
        for name, page in pages.items():
            write_atomic(folder / name, page.encode())
        result = {"format": 1, "compare": self.axis, "baseline": self.baseline}
        scaling = [each.summary() | {"sentence": sentences.scale(each)} for each in self.series]
        found = {"comparisons": self.summaries, "scaling": scaling}
        save_json(json or folder / "report.json", result | found | more)
        return [folder / name for name in names]
