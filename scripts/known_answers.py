"""The verdict's track record: judge changes whose effect on large models is known, and keep score.

    python scripts/known_answers.py               # about two hours on two cores
    python scripts/known_answers.py --seeds=6     # it takes the verdict's flags

The same command continues. With the default protocol, at any number of seeds, it writes
docs/results/answers.json, the leaderboard, and the score that each verdict quotes. With any
other, it only prints.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from xsagpt import cli
from xsagpt.console import UserError, table
from xsagpt.files import write_json
from xsagpt.study import launch
from xsagpt.study.cell import Cell
from xsagpt.verdict import command, judging, protocol, side_runs, words
from xsagpt.verdict.margin import OPPOSITE
from xsagpt.verdict.options import read_command

ROOT = Path(__file__).resolve().parent.parent
SAME = "no difference"
# The change, how it is asked for, and its known answer. docs/results.md gives the sources.
KNOWN = [
    ("xsa", "xsa", "better"),
    ("gate", "gate", "better"),
    ("diff", "diff", "better"),
    ("forget", "forget", "better"),
    ("a short causal convolution", "conv", "better"),
    ("Gated DeltaNet in three layers of four", "delta", "better"),
    ("SwiGLU for GELU, at equal parameters", "sa,mlp=swiglu,mlp_width=171", "better"),
    ("no value residual", "sa,value_residual=False", "worse"),
    ("learned positions for RoPE", "sa,pos_emb=learned", "worse"),
    ("one key and value head", "sa,n_kv_head=1", "worse"),
    ("sink_logit", "sink_logit", SAME),
    ("document_mask", "sa,document_mask=True", SAME),
    ("a window of 16 tokens in every layer", "sa,window=16", "worse"),
    ("twice the layers", "sa,n_layer=8", "better"),
    ("a placebo", "scripts/placebo.py", SAME),
]
LEADERBOARD = ["xsa", "diff", "gate", "sink_logit", "forget", "conv", "delta", "mla", "local"]


def mark(known: str, verdict: str) -> str:
    if verdict == known or (known, verdict) == (SAME, "can't tell"):
        return "right"
    return "opposite" if OPPOSITE.get(known) == verdict else "missed"


def score(answers: list[dict[str, Any]]) -> dict[str, int]:
    marks = [mark(row["known"], row["verdict"]) for row in answers]
    counts = {name: marks.count(name) for name in ("right", "opposite")}
    return {"cases": len(marks), **counts, "seeds": min(row["seeds"] for row in answers)}


def train_together(plans: list[protocol.Plan]) -> int:
    """Quicker than one verdict after another, since each network is then compiled once."""
    cells, tests = list[Cell](), list[side_runs.SkillTest]()
    for plan in (plan for plan in plans if not plan.texts[0].tuning):
        for sweep in plan.texts:
            sweep.prepare(sweep.cells)
        cells += plan.cells
        if plan.is_full:
            tests += side_runs.skill_tests(protocol.largest_pair(plan.texts[0].cells), plan.root)
    with judging.job_for(plans[0]) as job:
        for _ in range(3):  # text, and then two tries at each skill
            if stopped := launch.train_cells(list({c.folder: c for c in cells}.values()), job):
                return stopped
            cells = [cell for test in tests for cell in test.next_tries()]
    return 0


def judged(plan: protocol.Plan) -> dict[str, Any]:
    trained = judging.train(plan, with_costs=False)
    if trained.stopped or trained.trouble:
        raise UserError(" ".join(trained.trouble.values()) or "it was stopped")
    f, _ = judging.read(plan, trained)
    if f.withheld:
        raise UserError(f"there is no verdict on {plan.request.mode}, because {f.withheld}")
    found = {"verdict": f.verdict, "mode": plan.request.mode, "seeds": len(f.pairs)}
    found |= {"margin": f.whole.overall.mean, "half_width": f.whole.overall.half_width}
    found["parameters"] = [run.used["parameters"] for run in f.pairs[0]]
    return found | words.details(f)


def judge_all(modes: list[str], argv: Sequence[str]) -> tuple[dict[str, dict[str, Any]], bool]:
    """By mode, what was found; and whether the protocol was the default."""
    plans = [protocol.plan(read_command([mode, *argv])) for mode in modes]
    if plans[0].request.options.hours or plans[0].texts[0].settings.dry_run:
        raise UserError("this command takes neither --hours nor --dry_run")
    if train_together(plans):
        raise UserError("it was stopped. The same command continues.")
    found = {plan.request.mode: judged(plan) for plan in plans}
    return found, not command.departs_from_default(plans[0])


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return
    found, is_default = judge_all([mode for _, mode, _ in KNOWN], argv)
    answers = [{"change": change, "known": known} | found[mode] for change, mode, known in KNOWN]
    rows = [[row["change"], row["known"], row["verdict"]] for row in answers]
    print(table(["change", "known", "verdict"], rows), score(answers), sep="\n", flush=True)
    if is_default:
        write_json(ROOT / "docs/results/answers.json", answers)
        write_json(words.TRACK_RECORD, score(answers))
        if others := [mode for mode in LEADERBOARD if mode not in found]:
            found |= judge_all(others, argv)[0]
        write_json(ROOT / "docs/results/leaderboard.json", [found[mode] for mode in LEADERBOARD])


if __name__ == "__main__":
    cli.run(main)
