"""From runs to a report, and its files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from xsagpt.console import literal, table
from xsagpt.files import save_json, write_atomic
from xsagpt.study import description, figures, sentences, tables
from xsagpt.study.comparison import compare, same_batches
from xsagpt.study.results import Run
from xsagpt.study.scaling import find_series

Spell = Callable[[str], str]  # makes a user's text safe to show


def bullets(lines: list[str], spell: Spell) -> str:
    return "\n".join(f"- {spell(line)}" for line in lines)


def spelled_table(rows: tables.Table, spell: Spell) -> str:
    header, *body = [[spell(str(cell)) for cell in row] for row in rows]
    return table(header, body)


class Report:
    def __init__(self, runs: list[Run], axis: str, baseline: str) -> None:
        self.axis, self.baseline = axis, baseline
        self.comparisons = compare(runs, axis, baseline)
        self.summaries = [
            c.summary() | {"sentence": sentences.verdict(c)} for c in self.comparisons
        ]
        self.series = find_series(self.comparisons)
        self.tables = tables.tables(self.comparisons, self.summaries)
        self.pictures: list[str] = []  # drawn by others, and shown before its own

    @property
    def notes(self) -> list[str]:
        return [f"{c.name}: {note}" for c in self.comparisons for note in c.notes]

    def what_was_trained(self, spell: Spell) -> list[str]:
        shared, varying = description.of_baselines(self.comparisons)
        if not (pairs := [pair for c in self.comparisons for pair in c.pairs]):
            return []
        paired = sum(same_batches(a, b) and a.hashes.keys() == b.hashes.keys() for a, b in pairs)
        opening = (
            f"Each value of {self.axis} is an arm, and {self.baseline} is the baseline. A run is "
            f"paired with the baseline's run of the same seed; {paired} of {len(pairs)} pairs saw "
            "the same batch at every step. The baseline was trained as follows."
        )
        return [
            "## What was trained",
            spell(opening),
            bullets([f"{name}: {fact}" for name, fact in shared.items()], spell),
            spelled_table(varying, spell) if varying else "",
        ]

    def text(self, spell: Spell = str, paragraph: str = "") -> str:
        """The findings first, or the `paragraph` that sums them up; then the evidence."""
        findings = [summary["sentence"] for summary in self.summaries]
        findings += map(sentences.scale, self.series)
        parts = [spell(finding) for finding in ([paragraph] if paragraph else findings)]
        parts += ["## Notes", bullets(self.notes, spell)] if self.notes else []
        parts += self.what_was_trained(spell)
        for each in self.tables:
            parts += [f"## {each.title}", spelled_table(each.rows, spell), spell(each.caption)]
        return "\n\n".join(filter(None, parts))

    def write(
        self, folder: Path, title: str, json: str | None = None, paragraph: str = ""
    ) -> list[Path]:
        """Returns the plots."""
        names = figures.draw(self.comparisons, self.series, folder)
        images = "".join(f"\n![{name}]({name})\n" for name in self.pictures + names)
        pages = {
            "report.md": f"# {literal(title)}\n\n{self.text(literal, paragraph)}\n{images}",
            "report.csv": tables.as_csv(self.comparisons, self.summaries),
            "report.tex": tables.as_latex([each.rows for each in self.tables]),
        }
        for name, page in pages.items():
            write_atomic(folder / name, page.encode())
        result: dict[str, Any] = {"format": 1, "compare": self.axis, "baseline": self.baseline}
        scaling = [each.summary() | {"sentence": sentences.scale(each)} for each in self.series]
        result |= {"comparisons": self.summaries, "scaling": scaling}
        result |= {"paragraph": paragraph} if paragraph else {}
        save_json(json or folder / "report.json", result)
        return [folder / name for name in names]
