"""Reading a verdict off its folder. `xsagpt verdict` and `xsagpt report` both do it this way."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from xsagpt.study import rule, step_times
from xsagpt.study.comparison import Comparison, SkillScore
from xsagpt.study.pairing import other_code, other_test, pair_up
from xsagpt.study.results import COPYING, Run, read_runs
from xsagpt.verdict import side_runs
from xsagpt.verdict.options import TESTS
from xsagpt.verdict.protocol import AXIS, FRESH, RECIPE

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


def needs_skills(c: Comparison) -> bool:
    """The loss on new tokens forgives an arm for copying badly, but only if it can learn to.
    Up to release 0.3.0, the skills were always tested."""
    return RECIPE not in c.condition or abs(c.losses[COPYING].mean) >= side_runs.OTHER_COPYING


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
    further = 2 if RECIPE in c.condition else 1  # as release 0.3.0 gave
    if any(side_runs.needs_another(*tries, further) for tries in ((ours, theirs), (theirs, ours))):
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


def add_side_runs(c: Comparison, root: Path) -> None:
    tried = partial(try_in, root, c)
    if needs_skills(c) or all(tried(run, side_runs.SKILLS[0], 0) for run in c.pairs[0]):
        add_skills(c, tried)
    add_yardsticks(c, root)


def decide(sizes: list[Comparison]) -> None:
    """One arm under one recipe. Up to release 0.3.0, a verdict had one recipe and one look."""
    sizes.sort(key=lambda c: int(c.condition.get("width", 0)))
    rule.decide(sizes, TESTS if RECIPE in sizes[0].condition else 1)


def judge(root: Path, runs: list[Run], baseline: str) -> list[Comparison]:
    """Each idea is judged alone, as its own command judges it, with its largest size last."""
    lines, comparisons = defaultdict(list), []
    for run in runs:
        lines[run.labels[AXIS], run.labels.get(RECIPE)].append(run)
    for (arm, recipe), own in list(lines.items()):
        if arm != baseline:
            seeds = {run.labels["seed"] for run in own}  # another idea may have needed more
            others = [run for run in lines[baseline, recipe] if run.labels["seed"] in seeds]
            sizes = pair_up([*others, *own], AXIS, baseline)
            step_times.attach(root, sizes)
            largest = max(sizes, key=lambda c: int(c.condition.get("width", 0)))
            if not largest.withheld:
                add_side_runs(largest, root)
            decide(sizes)
            comparisons += sizes
    return comparisons
