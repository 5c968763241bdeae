"""The verdict's track record: judge changes whose effect on large models is known, and keep score.

    python scripts/known_answers.py               # about two and a half hours on two cores
    python scripts/known_answers.py --seeds=6     # it takes the verdict's flags

The same command continues. With the default protocol it writes docs/results/answers.json, the
leaderboard, and the score that each verdict quotes. With any other, it only prints.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from xsagpt.system import cli
from xsagpt.system.console import UserError, table
from xsagpt.system.files import read_json, write_json
from xsagpt.verdict import answer, command

ROOT = Path(__file__).resolve().parent.parent
SAME = "no difference"
OPPOSITE = {"better": "worse", "worse": "better"}
Row = dict[str, Any]


class Known(NamedTuple):
    """docs/results.md gives the sources."""

    change: str
    mode: str
    known: str
    against: str = "sa"
    flags: tuple[str, ...] = ()


SWIGLU = "mlp=swiglu,mlp_width=85"  # as many parameters as the GELU has
PLAIN = ("--recipe=plain",)  # tuning takes twice the runs
IN_VIEW = [  # when the protocol was chosen
    Known("xsa", "xsa", "better"),
    Known("gate", "gate", "better"),
    Known("diff", "diff", "better"),
    Known("forget", "forget", "better"),
    Known("a short causal convolution", "conv", "better"),
    Known("Gated DeltaNet in three layers of four", "delta", "better"),
    Known("SwiGLU for GELU, at equal parameters", f"sa,{SWIGLU}", "better"),
    Known("no value residual", "sa,value_residual=False", "worse"),
    Known("learned positions for RoPE", "sa,pos_emb=learned", "worse"),
    Known("one key and value head", "sa,n_kv_head=1", "worse"),
    Known("sink_logit", "sink_logit", SAME),
    Known("document_mask", "sa,document_mask=True", SAME),
    Known("a window of 16 tokens in every layer", "sa,window=16", "worse"),
    Known("twice the layers", "sa,n_layer=8", "better"),
    Known("a placebo", "scripts/placebo.py", SAME),
]
UNSEEN = [
    Known("Muon for AdamW, both tuned", "sa", "better", "sa,optimizer=adamw", PLAIN),
    Known("cautious weight decay", "cautious", "better"),
    Known("relu² for GELU", "sa,mlp=relu2", "better"),
    Known("the embedding added again at each layer", "embedding_again", "better"),
    Known(
        "a constant learning rate after the warm-up",
        "scripts/changes.py:ConstantRate",
        "worse",
        flags=PLAIN,
    ),
    Known("dropout of 0.1", "sa,dropout=0.1", "worse"),
    Known("z-loss of 1e-4", "z_loss", SAME),
    Known("GeGLU for SwiGLU", f"scripts/changes.py:GeGLU,{SWIGLU}", SAME, f"sa,{SWIGLU}"),
]
LEADERBOARD = """
    xsa diff gate sink_logit forget conv delta embedding_again z_loss leaky unet value_embeddings
    smear second_target moe normuon cautious sqrt_decay
"""


def mark(known: str, verdict: str) -> str:
    if verdict == known or (known, verdict) == (SAME, "can't tell"):
        return "right"
    return "opposite" if OPPOSITE.get(known) == verdict else "missed"


def score(answers: list[Row]) -> dict[str, Any]:
    """A lean is scored only where the answer has a sign, and never counts as a right verdict."""
    marks = [mark(row["known"], row["verdict"]) for row in answers]
    leans = [row["lean"] == row["known"] for row in answers if row["lean"] and row["known"] != SAME]
    counts = {name: marks.count(name) for name in ("right", "opposite")}
    unseen = [each == "right" for each, row in zip(marks, answers, strict=True) if row["unseen"]]
    parts = {"leans": leans, "unseen": unseen}
    shares = {name: {"cases": len(own), "right": sum(own)} for name, own in parts.items()}
    return {"cases": len(marks), **counts, **shares}


def judged(mode: str, against: str, argv: Sequence[str]) -> Row:
    """From the verdict's --json."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "verdict.json")
        command.main(
            [mode, f"--against=idea:{against}", "--confirm=False", *argv, f"--json={path}"]
        )
        said = read_json(path)
    if said.get("status") != "finished":
        raise UserError(said.get("paragraph", "a dry run gives no verdict"))
    kept = ["verdict", "lean", "seeds", "decided_by", "p", "tuned", "new_tokens_loss", "val_loss"]
    kept += ["skills", "non_embedding_parameters", "decoding_state_bytes"]
    recipes = {name: {key: own[key] for key in kept} for name, own in said["recipes"].items()}
    row = {"mode": mode} | {key: said[key] for key in ("verdict", "lean", "default_protocol")}
    return row | {"recipes": recipes}


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return
    answers: list[Row] = []
    for case in IN_VIEW + UNSEEN:
        about = {"change": case.change, "known": case.known, "unseen": case in UNSEEN}
        answers.append(about | judged(case.mode, case.against, [*case.flags, *argv]))
    rows = [[row["change"], row["known"], row["verdict"]] for row in answers]
    print(table(["change", "known", "verdict"], rows), score(answers), sep="\n", flush=True)
    if answers[0]["default_protocol"]:
        write_json(ROOT / "docs/results/answers.json", answers)
        write_json(answer.TRACK_RECORD, score(answers))
        board = [judged(mode, "sa", argv) for mode in LEADERBOARD.split()]
        write_json(ROOT / "docs/results/leaderboard.json", board)


if __name__ == "__main__":
    cli.run(main)
