"""Pairing each arm with its baseline, and deciding from what happened whether they compare."""

from collections import defaultdict
from typing import Any

from xsagpt.checks.check import Unchecked
from xsagpt.runs import identity
from xsagpt.source import comparable
from xsagpt.study.comparison import Comparison
from xsagpt.study.grid import KINDS
from xsagpt.study.results import Run

# To ask for one of the settings on the right is to ask for what follows from it, on the left.
FOLLOWS = {
    "min_lr": {"learning_rate"},
    "lr_decay_iters": {"max_iters"},
    "warmup_iters": {"max_iters"},
    "head_dim": {"n_embd", "n_head"},
    "tokens_per_step": {"batch_size", "block_size", "gradient_accumulation_steps"},
    "dtype": {"device"},
    "options": {"attn_mode", "idea"},
    "data": {"dataset", "dataset_revision", "text_column", "document_separator", "named_splits"},
}
# These move a loss only by rounding, or are judged by the tokens that were scored.
INCIDENTAL = {"device", "torch", "eval_tokens", "final_eval_tokens"}
CHOOSE_BATCHES = {
    "data",
    "tokenizer",
    "block_size",
    "tokens_per_step",
    "shuffle_mb",
    "val_fraction",
}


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


def other_length(a: Run, b: Run) -> str:
    if a.tokens == b.tokens:
        return ""
    return (
        f"the arms read {a.tokens:,} tokens against {b.tokens:,} (step {a.steps:,} against step "
        f"{b.steps:,})"
    )


def other_batches(a: Run, b: Run) -> bool:
    """At any step of which both have a record."""
    return any(a.hashes[step] != b.hashes[step] for step in a.hashes.keys() & b.hashes.keys())


def other_history(a: Run, b: Run) -> str:
    """Extending one of two runs, say, leaves them at one step by different schedules."""
    if odd := set(a.recipe_changes) ^ set(b.recipe_changes):
        step, name = min(odd)
        return f"{name} was changed at step {step:,} in one arm only"
    return ""


def other_code(a: Run, b: Run) -> str:
    """The code that they shared must have been the same. The first releases did not record it, so
    there a variant that model.py has lost is held only against a baseline from the same file."""
    if a.is_edit:
        return ""
    if how := comparable.shared_difference(a.record, b.record):
        return f"the arms were trained with different code: {how}"
    lost = [run for run in (a, b) if run.code.state == "unknown"]
    if lost and comparable.older_release(a.record) in (1, 2) and a.text != b.text:
        return f"the arms were trained with different code, and {lost[0].code.reason}"
    return ""


def asked_for(a: Run, b: Run, axis: str) -> set[str]:
    """The facts in which the grid and tuning mean these two runs to differ."""
    asked = a.asked(axis) | b.asked(axis)
    if asked - KINDS.keys():  # an option of an idea
        asked.add("options")
    return asked | {name for name, causes in FOLLOWS.items() if causes & asked}


def check_settings(c: Comparison, a: Run, b: Run, axis: str) -> None:
    differing = {name for name in a.facts | b.facts if a.facts.get(name) != b.facts.get(name)}

    def listed(names: set[str]) -> str:
        return ", ".join(f"{n} ({a.facts.get(n)} against {b.facts.get(n)})" for n in sorted(names))

    if unasked := differing - asked_for(a, b, axis) - INCIDENTAL:
        c.withhold(f"the arms also differ in {listed(unasked)}, which no grid or tuning asked for")
    if incidental := differing & INCIDENTAL - {axis}:
        c.note(f"differs from the baseline in {listed(incidental)}")
    if other_batches(a, b):
        if differing & CHOOSE_BATCHES:
            c.note(f"its batches differ from the baseline's: {listed(differing & CHOOSE_BATCHES)}")
        else:
            c.withhold("the arms were trained on different batches")


def check_run(c: Comparison, run: Run, arm: str) -> None:
    """Not checked is not passed. The first releases never checked trained weights, so their runs
    are not held to a check that can no longer be made."""
    if run.record.get("unchecked"):
        c.withhold(f"{arm} was trained with model_check=False")
    elif run.doubt:
        unjudged = isinstance(run.doubt, Unchecked)
        fate = "could not be checked for leaks" if unjudged else "fails the model check"
        c.withhold(f"{arm} {fate}")
        opening = f"the model check of {arm} says: "
        if not any(note.startswith(opening) for note in c.notes):  # one seed's is enough
            c.note(opening + run.doubt)
    elif run.doubt is None and comparable.older_release(run.record) in (1, 2):
        c.note(f"the trained weights of {arm} can no longer be checked for leaks")
    elif run.doubt is None:
        c.withhold(f"the trained weights of {arm} were not checked, and no longer can be")
    if run.mixed_code:
        c.withhold(f"the code of {arm} was changed in mid-run")
    if missing := run.steps - len(run.hashes):
        c.note(f"{run.folder.name}: its metrics.jsonl was cut short, and lacks {missing} step(s)")
    if run.code.state != "current":
        c.note(f"{arm}: {run.code.reason}")


def check_pair(c: Comparison, a: Run, b: Run, axis: str) -> None:
    check_run(c, a, c.arm)
    check_run(c, b, c.baseline)
    if (reason := other_code(a, b)) and identity.reusing():
        c.note(f"{reason}; {identity.REUSED}")
    else:
        c.withhold(reason)
    if not b.is_edit and (edit := comparable.shared_edit(b.record)):
        c.note(f"the baseline was not trained with today's code: {edit}")
    c.withhold(other_test(a, b))
    c.withhold(other_length(a, b) or other_history(a, b))
    if a.tokens == b.tokens:
        check_settings(c, a, b, axis)
    if alone := [key[0] for key in a.scores | b.scores if (key in a.scores) != (key in b.scores)]:
        names = ", ".join(dict.fromkeys(alone))
        c.note(f"not taken in the same way for both runs of a pair: {names}")


def check_text(c: Comparison, text: Comparison) -> None:
    """What the seeds on one text have in common."""
    facts = [a.facts for a, _ in text.pairs]
    names = dict.fromkeys(name for each in facts for name in each if name != "seed")
    if mixed := [name for name in names if len({str(each.get(name)) for each in facts}) > 1]:
        c.note(f"its seeds differ from one another in {', '.join(mixed)}")
    older = [a.labels["seed"] for a, _ in text.pairs if "rules" not in a.record["data"]]
    if 0 < len(older) < len(text.pairs):
        seeds = ", ".join(older)
        c.note(f"seed(s) {seeds} began under a release that could train on copies of held-out text")
    if not text.tuned:
        return
    ours, theirs = (run.tuning or {} for run in text.pairs[0])
    for arm, tuning in ((c.arm, ours), (c.baseline, theirs)):
        for name, side in tuning["edges"].items():
            value = f"{name}={tuning['best'][name]}"
            c.note(f"{arm} is best at {value}, the {side} tried, so it may be under-tuned")
        if shared := {a.labels["seed"] for a, _ in c.pairs} & set(map(str, tuning["seeds"])):
            c.withhold(f"seed {min(shared)} was also used to tune {arm}")
    budgets = [len(tuning["tried"]) * len(tuning["seeds"]) for tuning in (ours, theirs)]
    if budgets[0] != budgets[1]:
        c.note(f"it was tuned with {budgets[0]} trials, and the baseline with {budgets[1]}")


def add_seed(c: Comparison, seed: str, runs: list[Run], axis: str) -> None:
    if len(runs) == 2 and not any(run.trouble for run in runs):
        c.pairs.append((runs[0], runs[1]))
        check_pair(c, runs[0], runs[1], axis)
    elif len(runs) == 1:
        c.note(f"seed {seed} is left out: only {runs[0].labels[axis]} has it")
    for run in (run for run in runs if run.trouble):
        arm = run.labels[axis]
        c.note(f"seed {seed} is left out; {arm}: {run.trouble}")
        if run.code.state == "stale":
            c.withhold(f"{arm} is stale")
        elif run.diverged:  # the seeds that survive are not a fair sample
            c.withhold(f"{arm} diverged in seed {seed}")
        elif run.may_have_diverged:
            c.withhold(f"{arm} stopped in seed {seed}, and did not record why")


def pair_up(runs: list[Run], axis: str, baseline: str) -> list[Comparison]:
    """One for each other value of `axis`, under each condition. rule.py gives their verdicts."""
    cells: dict[tuple[Any, str], dict[str, Run]] = defaultdict(dict)
    for run in runs:
        condition = tuple(sorted((k, v) for k, v in run.labels.items() if k not in (axis, "seed")))
        cells[condition, run.labels[axis]][run.labels["seed"]] = run
    comparisons = []
    for (condition, arm), seeds in [item for item in cells.items() if item[0][1] != baseline]:
        bases = cells.get((condition, baseline), {})
        c = Comparison(arm, baseline, dict(condition), [])
        for seed in seeds | bases:
            add_seed(c, seed, [side[seed] for side in (seeds, bases) if seed in side], axis)
        for text in c.texts:
            check_text(c, text)
        if len(c.pairs) < 2 and not c.withheld:
            c.withhold("one seed gives no interval" if c.pairs else "there is no finished pair")
        comparisons.append(c)
    return comparisons
