"""The runs beside those on text: skills, and what more time or parameters give the baseline."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xsagpt.runs.outcome import last_row
from xsagpt.study.cell import Cell
from xsagpt.study.grid import folder_name, make_cell
from xsagpt.tasks.skills import SHORTEST, Skill
from xsagpt.training import costs
from xsagpt.verdict.protocol import OF_ONE_TEXT

SKILLS = ("recall", "copy")  # hops takes the baseline too long to learn
FIRST_STEPS = 50
LATER = 5  # each further try is so many times as long
LEARNED = 0.9  # of the answers right
LOST = 0.3
LONGER = 1.5  # times the baseline's steps
SAME_SIZE = 0.01  # a relative difference in parameters that is not worth a run


def side_run(cell: Cell, folder: Path, label: str, changes: dict[str, Any]) -> Cell:
    """`cell` with some settings changed. None takes a setting back to its default."""
    labels = cell.labels | {"run": label}
    kept = {name: value for name, value in cell.given.items() if name not in changes}
    changed = {name: value for name, value in changes.items() if value is not None}
    made = make_cell(labels, [("", kept), ("", changed)], folder / folder_name(labels))
    return replace(made, tuned=cell.tuned)


@dataclass
class SkillTest:
    """Each arm goes on from its weights on text. From scratch, a model that starts out looking
    nearby may never find the skill, though text would have taught it. A skill comes in a sudden
    jump, so an arm lacks it only after training several times as long as the other needed."""

    name: str
    pair: list[Cell]  # the baseline and the arm, on text
    root: Path

    def attempt(self, side: int, number: int, only_planned: bool = False) -> Cell:
        """The runs on text must have finished, unless this one is `only_planned`."""
        length = self.pair[0].settings.max_iters
        steps = min(length, max(FIRST_STEPS, min(length // 8, 1000))) * LATER**number
        changes: dict[str, Any] = dict.fromkeys([*Skill.unused, *OF_ONE_TEXT, "lr_decay_iters"])
        changes |= {"dataset": f"skill:{self.name}", "max_iters": steps, "eval_interval": steps}
        changes |= {"warmup_iters": steps // 10, "document_mask": False}
        changes["init_from"] = None if only_planned else str(self.pair[side].folder)
        return side_run(self.pair[side], self.root / "skills", f"{self.name}-{steps}", changes)

    def finished(self, side: int) -> list[Cell]:
        """Its tries so far, up to the first that has learned the skill."""
        cells: list[Cell] = []
        while len(cells) < 3 and (cell := self.attempt(side, len(cells))).status() == "finished":
            cells.append(cell)
            if accuracy_of(cell) >= LEARNED:
                break
        return cells

    def accuracy(self, side: int) -> float:
        return max(map(accuracy_of, self.finished(side)), default=0.0)

    def next_tries(self) -> list[Cell]:
        done = [len(self.finished(side)) for side in (0, 1)]
        learned = [self.accuracy(side) >= LEARNED for side in (0, 1)]
        wanted = [done[1 - side] + 1 if learned[1 - side] else 2 for side in (0, 1)]
        sides = [side for side in (0, 1) if not learned[side] and done[side] < min(wanted[side], 3)]
        return [self.attempt(side, done[side]) for side in sides]

    def lost_by(self, side: int) -> bool:
        had_time = len(self.finished(side)) > len(self.finished(1 - side))
        return had_time and self.accuracy(side) < LOST and self.accuracy(1 - side) >= LEARNED


def accuracy_of(cell: Cell) -> float:
    return float(last_row(cell.folder)["val_accuracy"])


def skill_tests(pair: list[Cell], root: Path) -> list[SkillTest]:
    long_enough = all(cell.settings.block_size >= SHORTEST for cell in pair)
    return [SkillTest(name, pair, root) for name in SKILLS] if long_enough else []


def yardsticks(pair: list[Cell], root: Path) -> dict[str, Cell]:
    """The baseline with more steps; and with a wider MLP, if the arms differ in size."""
    base, s = pair[0], pair[0].settings
    changes: dict[str, dict[str, Any]] = {
        "seconds": {"max_iters": int(LONGER * s.max_iters) + 1, "lr_decay_iters": None}
    }
    theirs, ours = (costs.size_of(costs.skeleton(cell.settings)).non_embedding for cell in pair)
    if abs(ours / theirs - 1) > SAME_SIZE:
        changes["parameters"] = {"mlp_width": 2 * (s.mlp_width or 4 * s.n_embd)}
    folder = root / "yardsticks"
    return {name: side_run(base, folder, f"more-{name}", changes[name]) for name in changes}
