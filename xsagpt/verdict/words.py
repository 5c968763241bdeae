"""A finding as one paragraph, and as a table."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from xsagpt.files import read_json
from xsagpt.study import sentences
from xsagpt.study.comparison import Comparison, rounded_up
from xsagpt.study.report import Report
from xsagpt.study.tables import DIFFERENCE, Section
from xsagpt.verdict.finding import Finding
from xsagpt.verdict.margin import Margin
from xsagpt.verdict.protocol import Plan
from xsagpt.verdict.side_runs import LEARNED

RECIPES = {
    "shifted": "the shifted-key recipe",
    "modern": "the modern recipe",
    "paper": "the XSA paper's recipe",
}
TRACK_RECORD = Path(__file__).with_name("track_record.json")  # scripts/known_answers.py writes it
LOSSES = {"val_loss": "validation loss", "new_tokens_loss": "loss on new tokens"}
EQUAL = {"seconds": "equal time", "parameters": "equal parameters"}


def text_of(c: Comparison) -> str:
    return str(c.pairs[0][1].settings["dataset"])


def signed(found: Any) -> str:
    """Anything with a mean and a half_width."""
    digits = 3 if (found.half_width or 1) >= 5e-3 else 4 if found.half_width >= 1e-4 else 7
    width = "" if found.half_width is None else f" ± {found.half_width:.{digits}f}"
    return f"{found.mean:+.{digits}f}{width}"


def on_skills(f: Finding) -> str:
    arm, base = f.texts[0].arm, f.texts[0].baseline
    if not any(max(skill.arm, skill.baseline) >= LEARNED for skill in f.skills):
        return (
            "Neither arm learned to recall or to copy from its context, so the loss may favour "
            "an idea that only looks nearby."
        )
    scores = [f"{s.name} {s.arm:.0%} against {s.baseline:.0%}" for s in f.skills]
    return f"In the tests of skills, {arm} against {base} gets right: {', '.join(scores)}."


def opening(f: Finding) -> str:
    arm, base, found = f.texts[0].arm, f.texts[0].baseline, f.deciding.overall
    loss = (
        f"{LOSSES[f.deciding.key]} differs by {signed(found)} (a 95% interval, from "
        f"{len(f.pairs)} seeds of each)."
    )
    if lost := [skill for skill in f.skills if skill.lost_by]:
        who = {"arm": arm, "baseline": base}
        why = " and ".join(f"{who[str(s.lost_by)]} does not learn to {s.name}" for s in lost)
        if f.verdict == "depends":
            return f"Whether {arm} is better than {base} depends on the task: {why}. Its {loss}"
        return f"The verdict is that {arm} is {f.verdict} than {base}, since {why}. Its {loss}"
    if f.parts_disagree:
        return (
            f"Whether {arm} is better than {base} depends on how much copying matters. Its {loss}"
        )
    if f.verdict == "depends":
        return f"Whether {arm} is better than {base} depends on the text. Over both, its {loss}"
    if f.verdict != "can't tell":
        return f"The verdict is that {arm} is {f.verdict} than {base}: its {loss}"
    gain, harm = (rounded_up(found.half_width + sign * found.mean) for sign in (-1, 1))
    why = f"A gain above {gain} and harm above {harm} are ruled out."
    if f.deciding.too_small:
        why = (
            f"That is not noise, but at this size a difference below {f.deciding.smallest:.2g} "
            "does not show which is better in a large model."
        )
    return f"These runs can't tell whether {arm} is better or worse than {base}: its {loss} {why}"


def on_loss(f: Finding) -> list[str]:
    said = []
    if len(f.texts) > 1:
        each = [f"{signed(c.overall or c.difference)} on {text_of(c)}" for c in f.deciding.texts]
        said.append(f"The difference is {' and '.join(each)}.")
    if f.deciding is f.new_tokens:
        said.append(
            "New tokens are those that cannot be copied from the context. Copying adds "
            f"{signed(f.copying)}, so the whole validation loss differs by "
            f"{signed(f.whole.overall)}."
        )
    elif f.new_tokens:
        said.append(
            f"Of that, {signed(f.copying)} comes from copying from the context, and "
            f"{signed(f.new_tokens.overall)} from predicting new tokens."
        )
    return said


def parts(f: Finding) -> list[tuple[str, Any]]:
    """The whole loss and its two parts, by name. What decides comes first."""
    whole = ("the whole loss", f.whole.overall)
    if not f.new_tokens:
        return [whole]
    found = [("new tokens", f.new_tokens.overall), ("copying", f.copying)]
    return [whole, *found] if f.deciding is f.whole else [*found, whole]


def on_costs(f: Finding) -> list[str]:
    def at_equal(name: str) -> str:
        cost = f.costs[name]
        if f.on_loss == "better":
            fates = {"better": "the gain is still there", "worse": "the gain is gone"}
            fate = fates.get(cost.verdict, "the gain may be gone")
        else:
            fate = {"better": "it is ahead", "worse": "it is behind"}.get(
                cost.verdict, "the two can't be told apart"
            )
        return f"at {EQUAL[name]} {fate} (about {signed(cost)})."

    time, (ours, theirs) = f.costs["seconds"], f.pairs[0]
    low, high = time.ratio_interval
    said = [f"A step takes {time.ratio:.2f} times as long ({low:.2f} to {high:.2f}), so"]
    said.append(at_equal("seconds"))
    if size := f.costs.get("parameters"):
        more = f"{abs(size.ratio - 1):.0%} {'more' if size.ratio > 1 else 'fewer'}"
        said += [f"It has {more} non-embedding parameters, so", at_equal("parameters")]
    else:
        said.append("The parameters are equal to within 1%.")
    own, other = ours.decoding_state_bytes, theirs.decoding_state_bytes
    if own is not None and other is not None:
        said.append(f"Its decoding state is {own / 1e3:,.0f} kB, against {other / 1e3:,.0f} kB.")
    return said


def track_record(plan: Plan, departs: bool) -> str:
    record = read_json(TRACK_RECORD)
    if not (plan.is_full and record):
        return "This protocol has no track record: it may not agree with large models."
    whose = "the default protocol, from which these runs differ," if departs else "this protocol"
    return (
        f"Of {record['cases']} changes whose effect on large models is known, {whose} got "
        f"{record['right']} right and {record['opposite']} the wrong way round, with "
        f"{record['seeds']} seeds each; it was chosen with those cases in view."
    )


def paragraph(f: Finding, plan: Plan, report: Report, departs: bool) -> str:
    c, recipe = f.texts[0], RECIPES[plan.request.options.recipe]
    if f.withheld:
        return f"There is no verdict on {c.arm} against {c.baseline}, because {f.withheld}."
    if plan.is_full:
        said = [opening(f), *on_loss(f), on_skills(f), *(on_costs(f) if f.costs else [])]
    else:
        said = [sentences.verdict(c), sentences.cost(c)]
    said.append(sentences.tuned(c) if c.tuned else "Neither arm was tuned.")
    said += map(sentences.scale, report.series)
    said += [sentences.trained_on(f.texts, recipe), *plan.remarks, track_record(plan, departs)]
    return " ".join(said)


def sections(f: Finding) -> list[Section]:
    """For report.md, before the tables of each text."""
    arm, base = f.texts[0].arm, f.texts[0].baseline
    first, *others = ([name, signed(part)] for name, part in parts(f))
    costs = [[f"{first[0]}, at {EQUAL[name]}", signed(cost)] for name, cost in f.costs.items()]
    rows = [first, *others, *costs]
    caption = (
        f"The loss of {arm} minus that of {base}. The verdict rests on the first row and on the "
        "skills. Rows at equal time or parameters are estimates. The tables further down are of "
        "the whole loss, on each text alone."
    )
    found = [Section("Verdict", caption, [["loss", DIFFERENCE], *rows])]
    if f.skills:
        scores = [[skill.name, f"{skill.baseline:.1%}", f"{skill.arm:.1%}"] for skill in f.skills]
        caption = "The share of answers that are right, after training on the skill alone."
        found.append(Section("Skills", caption, [["skill", base, arm], *scores]))
    return found


def figures(found: Any) -> dict[str, float] | None:
    return found and {"margin": found.mean, "half_width": found.half_width}


def by_text(margin: Margin) -> list[dict[str, Any]]:
    return [
        {"dataset": text_of(c), "verdict": c.short_verdict}
        | (figures(c.overall or c.difference) or {})
        | {"by_seed": {a.labels["seed"]: [a.final, b.final] for a, b in c.pairs}}
        for c in margin.texts
    ]


def details(f: Finding | None) -> dict[str, Any]:
    """For --json: what lies behind the verdict."""
    if not f:
        losses = ["decided_by", "texts", "new_tokens_loss", "copying_loss"]
        return dict.fromkeys([*losses, "skills", "costs", "decoding_state_bytes"])
    new = f.new_tokens
    costs = {
        name: {"ratio": cost.ratio, "verdict": cost.verdict} | (figures(cost) or {})
        for name, cost in f.costs.items()
    }
    states = [run.decoding_state_bytes for run in f.pairs[0]]
    return {
        "decided_by": "skills" if any(skill.lost_by for skill in f.skills) else f.deciding.key,
        "texts": by_text(f.whole),
        "new_tokens_loss": new
        and (figures(new.overall) or {}) | {"p": new.p, "texts": by_text(new)},
        "copying_loss": figures(f.copying),
        "skills": [asdict(skill) for skill in f.skills],
        "costs": costs,
        "decoding_state_bytes": dict(zip(("arm", "baseline"), states, strict=True)),
    }
