"""Reading a verdict off its folder. `xsagpt verdict` and `xsagpt report` both do it this way."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from xsagpt.study import rule, step_times
from xsagpt.study.comparison import Comparison, SkillScore
from xsagpt.study.pairing import other_code, other_test, pair_up
from xsagpt.study.results import Run, read_runs
from xsagpt.verdict import side_runs
from xsagpt.verdict.protocol import AXIS, FRESH

Tried = Callable[[Run, str, int], Run | None]  # a run on text, a skill, a number -> that try


def is_one(root: Path) -> bool:
    """The folders of --recipe=modern and paper, up to release 0.3.0, are plain sweeps."""
    has_parts = any((root / name).is_dir() for name in ("text-1", "skills", "reports"))
    return has_parts and not root.resolve().name.startswith(("modern-", "paper-"))


def runs_on_text(root: Path) -> list[Run]:
    return [run for text in sorted(root.glob("text-[12]")) or [root] for run in read_runs(text)]


def without_fresh_seeds(runs: list[Run]) -> list[Run]:
    """Those only confirm a winner, and are no part of its verdict."""
    return [run for run in runs if int(run.labels["seed"]) <= FRESH]


def try_in(root: Path, c: Comparison, start: Run, skill: str, number: int) -> Run | None:
    steps = side_runs.steps_of_try(number, start.steps, c.pairs[0][1].steps)
    run = Run(side_runs.folder_of(root, "skills", start.labels, f"{skill}-{steps}"), start.labels)
    return None if run.trouble else run


def add_skill(c: Comparison, skill: str, tried: Tried) -> None:
    def tries_from(start: Run) -> tuple[side_runs.Tries, list[int]]:
        """Up to the first that has learned the skill; and their steps."""
        tries, steps = list[float](), list[int]()
        while len(tries) < side_runs.MOST_TRIES and not side_runs.has_learned(tries):
            if not (run := tried(start, skill, len(tries))):
                break
            if run.doubt:
                c.withhold(f"the model check of {run.folder.name} says: {run.doubt}")
            tries.append(float(run.last["val_accuracy"]))
            steps.append(run.steps)
        return tries, steps

    (ours, our_steps), (theirs, their_steps) = map(tries_from, c.pairs[0])
    if side_runs.needs_another(ours, theirs) or side_runs.needs_another(theirs, ours):
        c.withhold("its runs on the skills have not all finished")
        return
    # Each arm's best try, and of equal ones the longest.
    right, own = max(zip(ours, our_steps, strict=True))
    other_right, other = max(zip(theirs, their_steps, strict=True))
    score = SkillScore(skill, right, other_right, own, other)
    if side_runs.has_lost(ours, theirs) or side_runs.has_lost(theirs, ours):
        score.lost_by = "arm" if score.arm < score.baseline else "baseline"
    c.skills = [*(c.skills or ()), score]


def add_skills(c: Comparison, tried: Tried) -> None:
    c.skills = []
    for skill in side_runs.skills_for([run.settings["block_size"] for run in c.pairs[0]]):
        add_skill(c, skill, tried)
    if c.skills and not any(side_runs.has_learned([s.arm, s.baseline]) for s in c.skills):
        c.note("neither arm learned a skill, so the loss may favour an idea that only looks nearby")


def add_yardsticks(c: Comparison, root: Path) -> None:
    ours, theirs = (run.used.get("parameters") for run in c.pairs[0])
    if not (ours and theirs):  # model.py has lost the idea
        return
    for name in ["seconds"] + ["parameters"] * (abs(ours / theirs - 1) > side_runs.SAME_SIZE):
        pairs = []
        for plain in (text.pairs[0][1] for text in c.texts):
            folder = side_runs.folder_of(root, "yardsticks", plain.labels, f"more-{name}")
            pairs.append((Run(folder, plain.labels), plain))
        if not any(a.trouble or other_test(a, b) or other_code(a, b) for a, b in pairs):
            c.yardsticks[name] = pairs


def judge(root: Path, runs: list[Run], baseline: str) -> list[Comparison]:
    """Each idea is judged alone, as its own command judges it, with its largest size last."""
    comparisons = pair_up(runs, AXIS, baseline)
    comparisons.sort(key=lambda c: int(c.condition.get("width", 0)))
    step_times.attach(root, comparisons)
    for arm in dict.fromkeys(c.arm for c in comparisons):
        *_, largest = sizes = [c for c in comparisons if c.arm == arm]
        if not largest.withheld:
            add_skills(largest, partial(try_in, root, largest))
            add_yardsticks(largest, root)
        rule.decide(sizes)
    return comparisons
