"""Print the tables of the localness paper's claims. docs/translation.md says what comes first.

python scripts/translation_claims.py out/multi30k_claims
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from xsagpt.study import scores, stats
from xsagpt.study.arms import mean_of, with_interval
from xsagpt.study.results import read_runs
from xsagpt.system import cli
from xsagpt.system.console import UserError, table
from xsagpt.system.files import read_json

Arms = dict[str, dict[str, dict[str, Any]]]  # arm -> seed -> its numbers
# The claim, and the arms whose results are added and taken away. Fixed before the runs were made.
CONTRASTS = [
    ("1", "local - sa"),
    ("1", "local_layer - sa"),
    ("1", "local_head - sa"),
    ("1", "local_fixed - sa"),
    ("1", "local - local_fixed"),
    ("1", "local_layer - local_fixed"),
    ("2", "local - local_all_layers"),
    ("2", "local_decoder - sa"),
    ("2", "local_cross - sa"),
    ("3", "shaw+local - shaw"),
    ("4", "local - sa - local_one_head + sa_one_head"),
    ("", "shaw - sa"),
    ("", "xsa - sa"),
]


def collect(sweep: Path) -> Arms:
    arms: Arms = {}
    for run in read_runs(sweep):
        scored = read_json(scores.files(run.folder, "bleu", run.steps)[-1]).get("result")
        if run.trouble or not scored:
            raise UserError(f"{run.folder}: {run.trouble or 'eval/bleu.py has not scored it'}")
        kept = {name: scored[name] for name in ("bleu", "signature", "precisions", "windows")}
        arms.setdefault(run.labels["arm"], {})[run.labels["seed"]] = {"loss": run.final} | kept
    return arms


def by_seed(arms: Arms, contrast: str, number: Callable[[dict[str, Any]], float]) -> list[float]:
    words = ["+", *contrast.split()]
    terms = list(zip(words[::2], words[1::2], strict=True))
    return [
        sum(number(arms[arm][seed]) * (1 if sign == "+" else -1) for sign, arm in terms)
        for seed in arms["sa"]
    ]


def signed(rows: list[list[float]], digits: int) -> list[str]:
    """In bold where the sign is settled, allowing for all the rows (Holm, 5%)."""
    found = [mean_of(values) for values in rows]
    cells = [f"{d:+.{digits}f}" for d in found]
    adjusted = stats.holm([d.p for d in found])
    return [f"**{c}**" if p < stats.ALPHA else c for c, p in zip(cells, adjusted, strict=True)]


def contrasts(arms: Arms) -> str:
    losses = signed([by_seed(arms, c, lambda run: run["loss"]) for _, c in CONTRASTS], 3)
    bleus = signed([by_seed(arms, c, lambda run: run["bleu"]) for _, c in CONTRASTS], 2)
    rows = [[*names, *cells] for names, *cells in zip(CONTRASTS, losses, bleus, strict=True)]
    loss, bleu = ([run[name] for run in arms["sa"].values()] for name in ("loss", "bleu"))
    baseline = ["", "sa", with_interval(loss, 3), with_interval(bleu, 2)]
    return table(["claim", "arms", "validation loss", "test BLEU"], [baseline, *rows])


def orders(arms: Arms) -> str:
    def gains(n: int) -> list[float]:
        return by_seed(arms, "local - sa", lambda run: run["precisions"][n])

    return table(["n", *range(1, 9)], [["local - sa", *signed([gains(n) for n in range(8)], 2)]])


def windows(arms: Arms) -> str:
    runs = [run["windows"] for run in arms["local_all_layers"].values()]
    means = [[fmean(run[layer]) for run in runs] for layer in runs[0]]
    widening = [last - second for second, last in zip(means[1], means[-1], strict=True)]
    row = ["window in tokens", *(with_interval(m, 1) for m in means), *signed([widening], 1)]
    return table(["layer", *runs[0], f"{len(means) - 1} minus 1"], [row])


def main(argv: Sequence[str]) -> None:
    if len(argv) != 1 or argv[0].startswith("-"):
        raise UserError("give the out_dir of config/study/multi30k_claims.py")
    arms = collect(Path(argv[0]))
    print("± is a 95% interval over the seeds. Bold is significant after Holm's correction.")
    print(contrasts(arms), orders(arms), windows(arms), sep="\n\n")


if __name__ == "__main__":
    cli.run(main)
