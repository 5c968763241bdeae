"""A verdict at a glance: one word from the two recipes, one line, and a small table."""

from xsagpt.study import page, rule
from xsagpt.study.comparison import Comparison
from xsagpt.study.results import NEW_TOKENS, WHOLE
from xsagpt.verdict.protocol import RECIPE

NAMES = {"plain": "a plain transformer", "strong": "the strong recipe"}


def word(lines: list[Comparison]) -> str:
    """`lines` has a comparison for each recipe. Empty if one of them is withheld."""
    said = {c.verdict for c in lines}
    if "" in said:
        return ""
    if {"better", "worse"} <= said:
        return "depends"
    return next(each for each in ("better", "worse", "depends", "can't tell") if each in said)


def lean(lines: list[Comparison]) -> str:
    """Only if neither recipe has a verdict, and they do not lean apart."""
    leans = {c.lean for c in lines} - {""}
    return leans.pop() if word(lines) == "can't tell" and len(leans) == 1 else ""


def deciding(lines: list[Comparison]) -> Comparison:
    """The one that gives the word or the lean; of two, the strong recipe."""
    wanted = word(lines), lean(lines)
    return next((c for c in lines[::-1] if (c.verdict, c.lean) == wanted), lines[-1])


def clause(c: Comparison) -> str:
    name, found = NAMES[c.condition[RECIPE]], c.losses[c.deciding]
    name = name if c.baseline == "sa" else f"{name} with {c.baseline}"
    if c.verdict in ("better", "worse"):
        return f"{c.verdict} than {name}" + ", by a lost skill" * bool(rule.on_skills(c))
    if c.verdict == "depends":
        return f"on {name}, {c.reason}"
    if c.lean:
        return f"leans {c.lean} on {name}"
    gain_ruled_out = found.half_width - found.mean < rule.scaled(rule.SMALLEST, c)
    return f"adds nothing to {name}" if gain_ruled_out else f"can't tell on {name}"


def row(c: Comparison, name: str) -> list[str]:
    losses = [format(c.losses[key]) for key in (NEW_TOKENS, WHOLE)]
    return [name, c.verdict + f", leans {c.lean}" * bool(c.lean), *losses, str(len(c.pairs))]


def opening(lines: list[Comparison], again: Comparison | None, spell: page.Spell) -> list[str]:
    """`again` is a winner's comparison on fresh seeds."""
    if not word(lines):
        return [spell(page.answer(c)) for c in lines]
    said = [spell(f"{lines[0].arm}: {word(lines)} ({'; '.join(map(clause, lines))}).")]
    rows = [["baseline", "verdict", "loss on new tokens", "whole loss", "seeds"]]
    rows += [row(c, c.condition[RECIPE]) for c in lines]
    if again and not again.withheld:
        rows.append(row(again, f"{again.condition[RECIPE]}, fresh seeds"))
    said.append(page.shown(rows, spell))
    if any(c.step_times for c in lines):
        said.append(page.shown(page.rows_of(lines, brief=True), spell))
    return said
