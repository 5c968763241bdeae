"""The runs beside those on text: skills, and what more time or parameters give the baseline.

Each arm learns a skill from its weights on text. From scratch, a model that starts out looking
nearby may never find the skill, though text would have taught it. A skill comes in a sudden jump,
so an arm lacks it only after training up to 25 times as long as the other needed.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from xsagpt.runs.outcome import last_row
from xsagpt.study.cell import Cell
from xsagpt.study.grid import folder_name, make_cell
from xsagpt.tasks.skills import SHORTEST, Skill
from xsagpt.training import costs
from xsagpt.verdict.protocol import OF_ONE_TEXT

SKILLS = ("recall", "copy")  # hops takes the baseline too long to learn
OTHER_COPYING = 0.02  # arms whose losses from copying differ by this much are tested on the skills
FIRST_STEPS = 50
LATER = 5  # each further try is so many times as long
MOST_TRIES = 3
LEARNED = 0.9  # of the answers right
LOST = 0.3
LONGER = 1.5  # times the baseline's steps
SAME_SIZE = 0.01  # a relative difference in parameters that is not worth a run
Tries = list[float]  # an arm's share of right answers in each of its tries at one skill


def steps_of_try(number: int, own: int, baseline: int) -> int:
    """`own` and `baseline` are the steps on text. Both arms' tries read the same tokens too."""
    first = min(baseline, max(FIRST_STEPS, min(baseline // 8, 1000)))
    return max(1, first * LATER**number * own // baseline)


def has_learned(tries: Tries) -> bool:
    return max(tries, default=0) >= LEARNED


def needs_another(own: Tries, other: Tries, further: int = 2) -> bool:
    """An arm that lags gets so many `further` tries than the other needed."""
    wanted = len(other) + further if has_learned(other) else 2
    return not has_learned(own) and len(own) < min(wanted, MOST_TRIES)


def has_lost(own: Tries, other: Tries) -> bool:
    return len(own) > len(other) and max(own) < LOST and has_learned(other)


def folder_of(root: Path, kind: str, labels: dict[str, str], run: str) -> Path:
    """`labels` are those of the run on text that it is made from."""
    return root / kind / folder_name(labels | {"run": run})


def side_run(cell: Cell, root: Path, kind: str, run: str, changes: dict[str, Any]) -> Cell:
    """`cell` with some settings changed. None takes a setting back to its default."""
    kept = {name: value for name, value in cell.given.items() if name not in changes}
    changed = {name: value for name, value in changes.items() if value is not None}
    folder = folder_of(root, kind, cell.labels, run)
    made = make_cell(cell.labels | {"run": run}, [("", kept), ("", changed)], folder)
    return replace(made, tuned=cell.tuned, peers=cell.peers, watched=cell.watched)


def skills_for(block_sizes: list[int]) -> tuple[str, ...]:
    return SKILLS if min(block_sizes) >= SHORTEST else ()


def attempt(
    skill: str, number: int, cell: Cell, base: Cell, root: Path, real: bool = False
) -> Cell:
    """A try of `cell`'s arm. Only a `real` one starts from its weights, which must then exist."""
    steps = steps_of_try(number, cell.settings.max_iters, base.settings.max_iters)
    changes: dict[str, Any] = dict.fromkeys([*Skill.unused, *OF_ONE_TEXT, "lr_decay_iters"])
    changes |= {"dataset": f"skill:{skill}", "max_iters": steps, "eval_interval": steps}
    changes |= {"warmup_iters": steps // 10, "document_mask": False}
    changes["init_from"] = str(cell.folder) if real else None
    return side_run(cell, root, "skills", f"{skill}-{steps}", changes)


def accuracies(tries: list[Cell]) -> Tries:
    return [last_row(cell.folder)["val_accuracy"] for cell in tries]


def finished_tries(skill: str, cell: Cell, base: Cell, root: Path) -> list[Cell]:
    """Up to the first that has learned the skill."""
    found: list[Cell] = []
    while len(found) < MOST_TRIES and not has_learned(accuracies(found)):
        tried = attempt(skill, len(found), cell, base, root)
        if tried.status() != "finished":
            break
        found.append(tried)
    return found


def next_tries(
    pair: list[Cell], root: Path, others: dict[str, Tries] | None = None
) -> list[tuple[str, int, Cell]]:
    """(the skill, the try's number, the run on text). `pair` is the baseline and the arm.
    An edit's arm is trained alone, and is told the other's tries as `others`."""
    found = []
    for skill in skills_for([cell.settings.block_size for cell in pair]):
        tries = [accuracies(finished_tries(skill, cell, pair[0], root)) for cell in pair]
        rivals = tries[::-1] if others is None else [others.get(skill, [])]
        for cell, own, other in zip(pair, tries, rivals, strict=False):
            if needs_another(own, other):
                found.append((skill, len(own), cell))
    return found


def yardsticks(pair: list[Cell], root: Path, timed: bool) -> list[Cell]:
    """The baseline with more steps, if the arms can be `timed`; and with a wider MLP, if they
    differ in size."""
    s, changes = pair[0].settings, dict[str, dict[str, Any]]()
    if timed:
        changes["seconds"] = {"max_iters": int(LONGER * s.max_iters) + 1, "lr_decay_iters": None}
    theirs, ours = (costs.size_of(costs.skeleton(cell.settings)).non_embedding for cell in pair)
    if abs(ours / theirs - 1) > SAME_SIZE:
        changes["parameters"] = {"mlp_width": 2 * (s.mlp_width or 4 * s.n_embd)}
    return [side_run(pair[0], root, "yardsticks", f"more-{n}", changes[n]) for n in changes]
