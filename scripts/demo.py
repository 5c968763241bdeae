"""What `make demo` runs: a sweep, a sample and a report, cut down to one screen.

python scripts/demo.py --max_iters=3000 --out_dir=out/longer
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import sample
from eval import report
from xsagpt.settings.arguments import read_layers
from xsagpt.study.sweeps import Sweep, SweepSettings
from xsagpt.system import cli
from xsagpt.system.files import read_json

STUDY = "study/demo_recipes"
# It ends in mid-statement, or so small a model would often wander off into a long docstring.
PROMPT = "class Reader:\n    def __init__(self, name):\n        self"
SAMPLING = ["--max_new_tokens=200", "--temperature=0.8", "--top_k=10"]
LINES, COLUMNS = 12, 76  # of the sample, at most

OPENING = """\
Training six tiny GPTs on Python's standard library: two recipes, three seeds each.
  paper:  the XSA paper's, with AdamW
  modern: with Muon, a table of token pairs and more (config/base/modern.py)
"""
LAST_SCREEN = """
The modern recipe's first model wrote this, from the third line's "self" on:

{sample}

{answer}
The plot:   {root}/curves.png
The report: {root}/report.md

Next, judge an idea, or train on your own text:
  make verdict MODE=xsa
  .venv/bin/python train.py config/cpu_small.py --dataset=my_text.txt"""


def printed_by(command: Callable[[Sequence[str]], None], *argv: str) -> str:
    with redirect_stdout(StringIO()) as output:
        command(argv)
    return output.getvalue()


def main(argv: Sequence[str]) -> int:
    sweep = Sweep(read_layers(SweepSettings, [STUDY, *argv], __doc__))
    if sweep.settings.dry_run:
        print(sweep.costs())
        return 0
    print(OPENING)
    if status := sweep.run():
        return status
    run = next(cell.folder for cell in sweep.cells if cell.labels["recipe"] == "modern")
    text = printed_by(sample.main, str(run), f"--start={PROMPT}", *SAMPLING)
    printed_by(report.main, str(sweep.root))
    (comparison,) = read_json(sweep.root / "report.json")["comparisons"]
    print(
        LAST_SCREEN.format(
            sample="\n".join(f"  | {line[:COLUMNS]}" for line in text.splitlines()[:LINES]),
            answer=comparison["sentence"],
            root=sweep.root,
        )
    )
    return 0


if __name__ == "__main__":
    cli.run(main)
