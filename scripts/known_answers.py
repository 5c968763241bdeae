"""The verdict's track record: judge changes whose effect on large models is known, and keep score.

    python scripts/known_answers.py               # about two hours on two cores
    python scripts/known_answers.py --seeds=6     # it takes the verdict's flags

The same command continues. With the default protocol, at any number of seeds, it writes
docs/results/answers.json, the leaderboard, and the score that each verdict quotes. With any
other, it only prints.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from xsagpt.system import cli
from xsagpt.system.console import UserError, table
from xsagpt.system.files import read_json, write_json
from xsagpt.verdict import answer, command

ROOT = Path(__file__).resolve().parent.parent
SAME = "no difference"
OPPOSITE = {"better": "worse", "worse": "better"}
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


def judged(mode: str, argv: Sequence[str]) -> dict[str, Any]:
    """From the verdict's --json. In these rows, `margin` is that of the whole loss."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "verdict.json")
        command.main([mode, "--against=idea:sa", "--confirm=False", *argv, f"--json={path}"])
        said = read_json(path)
    if said.get("status") != "finished":
        raise UserError(said.get("paragraph", "a dry run gives no verdict"))
    kept = ["verdict", "seeds", "default_protocol", "decided_by", "texts", "skills"]
    kept += ["new_tokens_loss", "copying_loss", "decoding_state_bytes"]
    row = {"mode": mode, "parameters": said["non_embedding_parameters"]}
    row |= {key: said["val_loss"][key] for key in ("margin", "half_width")}
    return row | {key: said[key] for key in kept}


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return
    found = {mode: judged(mode, argv) for _, mode, _ in KNOWN}
    answers = [{"change": change, "known": known} | found[mode] for change, mode, known in KNOWN]
    rows = [[row["change"], row["known"], row["verdict"]] for row in answers]
    print(table(["change", "known", "verdict"], rows), score(answers), sep="\n", flush=True)
    if all(row["default_protocol"] for row in answers):
        write_json(ROOT / "docs/results/answers.json", answers)
        write_json(answer.TRACK_RECORD, score(answers))
        found |= {mode: judged(mode, argv) for mode in LEADERBOARD if mode not in found}
        write_json(ROOT / "docs/results/leaderboard.json", [found[mode] for mode in LEADERBOARD])


if __name__ == "__main__":
    cli.run(main)
