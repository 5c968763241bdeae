"""Pairing each arm with its baseline, and deciding from what happened whether they compare."""

import math
import zlib
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from functools import cached_property
from statistics import fmean, median
from typing import Any

import numpy as np

from xsagpt.checks.check import Unchecked
from xsagpt.runs import identity
from xsagpt.source import comparable
from xsagpt.study import stats
from xsagpt.study.error import Estimate, Losses, estimate, regret, trial_noise
from xsagpt.study.results import Run, tokens_to_reach


def same_batches(a: Run, b: Run) -> bool:
    """At every step of which both have a record."""
    steps = a.hashes.keys() & b.hashes.keys()
    return bool(steps) and all(a.hashes[step] == b.hashes[step] for step in steps)


def other_test(a: Run, b: Run) -> str:
    """Why the two final losses are not of the same tokens; empty if they are."""
    if a.settings["tokenizer"] != b.settings["tokenizer"]:
        return "the tokenizer differs, so the losses measure different things"
    hashed = a.scored and b.scored  # version 0.1.0 kept no hash: go by what chose its tokens
    if a.scored == b.scored if hashed else a.chose_tokens == b.chose_tokens:
        return ""
    causes = [name for name in a.chose_tokens if a.chose_tokens[name] != b.chose_tokens[name]]
    cause = f" ({', '.join(causes)} differs)" if causes else ""
    return f"the arms were scored on different validation tokens{cause}"


def other_length(a: Run, b: Run, axis: str) -> str:
    """Empty unless their lengths differ in a way that the grid did not ask for."""
    unasked = "which is not what the grid varies"
    if a.length == b.length or (a.varies_length(axis) and b.varies_length(axis)):
        return ""
    if a.steps != b.steps:
        return f"the arms ended at step {a.steps:,} against step {b.steps:,}, {unasked}"
    if a.in_sweep and not (a.plan and b.plan):  # of version 0.1.0, where only its grid can do this
        return ""
    return f"the arms saw {a.length[1]:,} tokens against {b.length[1]:,}, {unasked}"


def other_history(a: Run, b: Run) -> str:
    """Extending one of two runs, say, leaves them at one step by different schedules."""
    if a.recipe_changes == b.recipe_changes:
        return ""
    odd = a.recipe_changes + b.recipe_changes
    step, name = next(c for c in odd if c not in a.recipe_changes or c not in b.recipe_changes)
    return f"{name} was changed at step {step:,} in one arm only"


def other_code(a: Run, b: Run) -> str:
    """The code that they shared must have been the same. Older releases did not record it, so
    there a variant that model.py has lost is held only against a baseline from the same file."""
    if how := comparable.shared_difference(a.record, b.record):
        return f"the arms were trained with different code: {how}"
    lost = [run for run in (a, b) if run.code.state == "unknown"]
    if lost and comparable.older_release(a.record) in (1, 2) and a.text != b.text:
        return f"the arms were trained with different code, and {lost[0].code.reason}"
    return ""


@dataclass
class Comparison:
    arm: str
    baseline: str
    condition: dict[str, str]  # its value on each other axis
    pairs: list[tuple[Run, Run]]  # (arm, baseline) of each seed in which both finished
    notes: list[str] = field(default_factory=list)
    withheld: str = ""  # why no verdict can be given
    verdict: str = ""
    corrected_p: float | None = None  # by Holm's method, for all the comparisons of its report

    @property
    def name(self) -> str:
        return ", ".join([self.arm, *(f"{axis}={value}" for axis, value in self.condition.items())])

    @property
    def short_verdict(self) -> str:
        """better, worse or can't tell"""
        return self.verdict.partition(":")[0]

    @cached_property
    def difference(self) -> stats.Difference:
        return stats.difference([a.final for a, _ in self.pairs], [b.final for _, b in self.pairs])

    def pairs_of(self, seeds: list[str]) -> list[tuple[Run, Run]]:
        by_seed = {a.labels["seed"]: (a, b) for a, b in self.pairs}
        return [by_seed[seed] for seed in seeds]

    def losses(self, seeds: list[str]) -> list[Losses]:
        """The arm's and the baseline's."""
        sides = []
        for runs in zip(*self.pairs_of(seeds), strict=True):
            side = Losses(np.array([run.final for run in runs]))
            if len({(run.scored, len(run.parts)) for run in runs}) == 1:
                side.parts = np.array([run.parts for run in runs])
            if tuning := runs[0].tuning:
                spread = self.difference.paired_sd or 0.0
                noise = trial_noise(spread, len(self.pairs), len(tuning["seeds"]))
                tried = [trial["loss"] for trial in tuning["tried"] if trial["loss"] is not None]
                side.regret = regret(tried, noise, zlib.crc32(runs[0].folder.name.encode()))
            sides.append(side)
        return sides

    @cached_property
    def overall(self) -> Estimate | None:
        """The difference again, allowing also for the text and the tuning. Verdicts go by this."""
        seeds = [a.labels["seed"] for a, _ in self.pairs]
        return estimate([1, -1], self.losses(seeds)) if len(seeds) > 1 else None

    @property
    def tuned(self) -> dict[str, dict[str, float]] | None:
        ours, theirs = (run.tuning for run in self.pairs[0]) if self.pairs else (None, None)
        return {"arm": ours["best"], "baseline": theirs["best"]} if ours and theirs else None

    @property
    def time_ratio(self) -> float:
        return median(a.token_seconds / b.token_seconds for a, b in self.pairs)

    @property
    def time_interval(self) -> tuple[float, float] | None:
        ours, theirs = np.log([[run.token_seconds for run in pair] for pair in self.pairs]).T
        d = stats.difference(ours.tolist(), theirs.tolist())
        if d.half_width is None:
            return None
        return math.exp(d.mean - d.half_width), math.exp(d.mean + d.half_width)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def withhold(self, reason: str) -> None:
        """The first reason goes in the verdict, and the others in the notes."""
        if reason and self.withheld and reason != self.withheld:
            self.note(reason)
        self.withheld = self.withheld or reason

    def add_seed(self, seed: str, runs: list[Run], axis: str) -> None:
        if len(runs) == 2 and not any(run.trouble for run in runs):
            self.pairs.append((runs[0], runs[1]))
        elif len(runs) == 1:
            self.note(f"seed {seed} is left out: only {runs[0].labels[axis]} has it")
        for run in (run for run in runs if run.trouble):
            arm = run.labels[axis]
            self.note(f"seed {seed} is left out; {arm}: {run.trouble}")
            if run.code.state == "stale":
                self.withhold(f"{arm} is stale")
            elif run.diverged:  # the seeds that survive are not a fair sample
                self.withhold(f"{arm} diverged in seed {seed}")
            elif run.may_have_diverged:
                self.withhold(f"{arm} stopped in seed {seed}, and did not record why")

    def check_soundness(self, run: Run, arm: str) -> None:
        """Not checked is not passed. Older releases never checked trained weights, so their runs
        are not held to a check that can no longer be made."""
        if run.record.get("unchecked"):
            self.withhold(f"{arm} was trained with model_check=False")
        elif run.doubt:
            unjudged = isinstance(run.doubt, Unchecked)
            fate = "could not be checked for leaks" if unjudged else "fails the model check"
            self.withhold(f"{arm} {fate}")
            opening = f"the model check of {arm} says: "
            if not any(note.startswith(opening) for note in self.notes):  # one seed's is enough
                self.note(opening + run.doubt)
        elif run.doubt is None and comparable.older_release(run.record) in (1, 2):
            self.note(f"the trained weights of {arm} can no longer be checked for leaks")
        elif run.doubt is None:
            self.withhold(f"the trained weights of {arm} were not checked, and no longer can be")

    def check_pairs(self, axis: str) -> None:
        for a, b in self.pairs:
            if not same_batches(a, b):
                self.note(f"seed {a.labels['seed']} is not paired: its batches differ")
            for run in (a, b):
                self.check_soundness(run, run.labels[axis])
                if run.mixed_code:
                    self.withhold(f"the code of {run.labels[axis]} was changed in mid-run")
                if run.gap:
                    self.note(f"{run.folder.name}: {run.gap}")
                if run.code.state != "current":
                    self.note(f"{run.labels[axis]}: {run.code.reason}")
            for reason in (other_test(a, b), other_length(a, b, axis)):
                self.withhold(reason)
            if a.length == b.length:
                self.withhold(other_history(a, b))
            if (reason := other_code(a, b)) and identity.reusing():
                self.note(f"{reason}; {identity.REUSED}")
            else:
                self.withhold(reason)
            if edit := comparable.shared_edit(b.record):
                self.note(f"the baseline was not trained with today's code: {edit}")

    def check_tuning(self) -> None:
        if not self.tuned:
            return
        ours, theirs = (run.tuning or {} for run in self.pairs[0])
        for arm, tuning in ((self.arm, ours), (self.baseline, theirs)):
            for name, side in tuning["edges"].items():
                value = f"{name}={tuning['best'][name]}"
                self.note(f"{arm} is best at {value}, the {side} tried, so it may be under-tuned")
            if shared := {a.labels["seed"] for a, _ in self.pairs} & set(map(str, tuning["seeds"])):
                self.withhold(f"seed {min(shared)} was also used to tune {arm}")
        budgets = [len(tuning["tried"]) * len(tuning["seeds"]) for tuning in (ours, theirs)]
        if budgets[0] != budgets[1]:
            self.note(f"it was tuned with {budgets[0]} trials, and the baseline with {budgets[1]}")

    def name_differences(self, axis: str) -> None:
        expected = {axis, *(self.tuned or {}).get("arm", ())}
        if "learning_rate" in expected and self.tuned:
            expected.add("min_lr")  # which follows it
        differing = {
            f"{name} ({a.facts.get(name)} against {b.facts.get(name)})": None
            for a, b in self.pairs
            for name in a.facts | b.facts
            if name not in expected and a.facts.get(name) != b.facts.get(name)
        }
        if differing:
            self.note(f"differs from the baseline in {', '.join(differing)}")
        facts = [a.facts for a, _ in self.pairs]
        names = dict.fromkeys(name for each in facts for name in each if name != "seed")
        if mixed := [name for name in names if len({str(each.get(name)) for each in facts}) > 1]:
            self.note(f"its seeds differ from one another in {', '.join(mixed)}")

    def measured(self) -> dict[str, dict[str, Any]]:
        """The scores that both runs of a pair have, taken in the same way. Notes the others."""
        both, alone = defaultdict(list), dict[str, None]()
        for a, b in self.pairs:
            for key in a.scores | b.scores:
                if key in a.scores and key in b.scores:
                    both[key].append((a.scores[key], b.scores[key]))
                else:
                    alone[key[0]] = None
        if alone:
            self.note(f"not taken in the same way for both runs of a pair: {', '.join(alone)}")
        found, count = {}, Counter[str]()
        for (label, _), values in both.items():
            count[label] += 1
            name = label if count[label] == 1 else f"{label} (sample {count[label]})"
            found[name] = {"baseline": fmean(b for _, b in values)}
            found[name] |= asdict(stats.difference(*zip(*values, strict=True)))
        return found

    def summary(self) -> dict[str, Any]:
        measured = self.measured()
        out = {
            "arm": self.arm,
            "condition": self.condition,
            "verdict": self.verdict,
            "notes": self.notes,
            "tuned": self.tuned,
        }
        if not self.pairs:
            return out
        arms, bases = ([pair[i] for pair in self.pairs] for i in (0, 1))
        target, total = fmean(b.final for b in bases), fmean(b.length[1] for b in bases)
        cost, overall = self.time_ratio, self.overall
        end_of_curve = fmean(b.curve[b.steps] for b in bases)
        tokens, pace = tokens_to_reach(arms, end_of_curve), fmean(b.token_seconds for b in bases)
        return out | {
            "difference": asdict(self.difference),
            "overall": overall and asdict(overall) | {"shares": overall.shares},
            "corrected_p": self.corrected_p,
            "loss": fmean(a.final for a in arms),
            "baseline_loss": target,
            "by_seed": {a.labels["seed"]: [a.final, b.final] for a, b in self.pairs},
            "parameters": [arms[0].parameters(), bases[0].parameters()],
            "non_embedding_parameters": [run.used.get("parameters") for run in self.pairs[0]],
            "decoding_state_bytes": [run.decoding_state_bytes for run in self.pairs[0]],
            "time_ratio": cost,
            "time_interval": self.time_interval,
            "tokens_to_baseline": tokens,
            "seconds_to_baseline": tokens and tokens * pace * cost,
            "baseline_tokens": int(total),
            "baseline_seconds": total * pace,
            "measured": measured,
        }


def note_edges(comparisons: list[Comparison]) -> None:
    """A grid over the learning rate compares equal rates, and may not hold an arm's best."""
    lines = defaultdict(list)
    for c in comparisons:
        if c.pairs and "learning_rate" in c.condition:
            lines[c.arm, str(c.condition | {"learning_rate": None})].append(c)
    for line in (line for line in lines.values() if len(line) > 1):
        line.sort(key=lambda c: c.pairs[0][0].settings["learning_rate"])
        for side, arm in enumerate((line[0].arm, line[0].baseline)):
            best = min(line, key=lambda c: fmean(pair[side].final for pair in c.pairs))
            if best is line[0] or best is line[-1]:
                best.note(f"{arm} is best here, at the edge of the rates that have results")


def rounded_up(bound: float) -> str:
    """To two digits, and upward, so that no more is ruled out than the interval does."""
    if bound <= 0:
        return "0"
    digits = max(0, 1 - math.floor(math.log10(bound)))
    return f"{math.ceil(round(bound * 10**digits, 6)) / 10**digits:.{digits}f}"


def verdict_of(found: Estimate, corrected_p: float, comparisons: int) -> str:
    if corrected_p < stats.ALPHA:
        return "better" if found.mean < 0 else "worse"
    if found.p < stats.ALPHA:
        return (
            f"can't tell: {'better' if found.mean < 0 else 'worse'} if taken alone "
            f"(p = {found.p:.2g}), but not after the correction for {comparisons} comparisons "
            f"(p = {corrected_p:.2g})"
        )
    if not found.half_width:
        return "can't tell: the two arms have the same loss in every seed"
    gain, harm = (rounded_up(found.half_width + sign * found.mean) for sign in (-1, 1))
    return f"can't tell: a gain above {gain} and harm above {harm} are ruled out"


def decide(comparisons: list[Comparison]) -> None:
    """Give each its verdict. With no true effect, at most 5% of reports have a false one, which
    tests/false_verdicts.py checks by simulation."""
    ps = [c.overall.p if c.overall and not c.withheld else 1.0 for c in comparisons]
    for c, p in zip(comparisons, stats.holm(ps), strict=True):
        if c.withheld or not c.overall:
            c.verdict = f"can't tell: {c.withheld or 'one seed gives no interval'}"
        else:
            c.corrected_p, c.verdict = p, verdict_of(c.overall, p, len(comparisons))


def compare(runs: list[Run], axis: str, baseline: str) -> list[Comparison]:
    cells: dict[tuple[Any, str], dict[str, Run]] = defaultdict(dict)
    for run in runs:
        condition = tuple(sorted((k, v) for k, v in run.labels.items() if k not in (axis, "seed")))
        cells[condition, run.labels[axis]][run.labels["seed"]] = run
    comparisons = []
    for (condition, arm), seeds in [item for item in cells.items() if item[0][1] != baseline]:
        bases = cells.get((condition, baseline), {})
        c = Comparison(arm, baseline, dict(condition), [])
        for seed in seeds | bases:
            c.add_seed(seed, [side[seed] for side in (seeds, bases) if seed in side], axis)
        c.check_pairs(axis)
        c.check_tuning()
        c.name_differences(axis)
        c.withheld = c.withheld or ("" if c.pairs else "there is no finished pair")
        comparisons.append(c)
    note_edges(comparisons)
    decide(comparisons)
    return comparisons
