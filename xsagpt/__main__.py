"""xsagpt COMMAND [arguments]. Every command takes --help."""

import importlib
import sys
from typing import NoReturn

import xsagpt
from xsagpt.system.cli import run

COMMANDS = {
    "train": ("xsagpt.train", "train a model, or continue a run"),
    "sample": ("xsagpt.sample", "text from a trained model"),
    "bench": ("xsagpt.bench", "measure speed and memory"),
    "sweep": ("xsagpt.sweep", "train a grid of paired runs"),
    "verdict": ("xsagpt.verdict.command", "is this change better? Trains it, and says"),
    "ledger": ("xsagpt.verdict.scoreboard", "every verdict so far, as a table and a plot"),
    "report": ("xsagpt.eval.report", "compare the arms of a sweep, with error bars"),
    "tasks": ("xsagpt.eval.tasks", "lm-eval's tasks; by default the XSA paper's eight"),
    "similarity": ("xsagpt.eval.similarity", "the similarity bias, and what a variant learned"),
    "needles": ("xsagpt.eval.needles", "retrieval by depth and length"),
    "manyshot": ("xsagpt.eval.manyshot", "classification from demonstrations, and their order"),
    "positions": ("xsagpt.eval.positions", "loss by position in long documents"),
    "outliers": ("xsagpt.eval.outliers", "the largest attention logits and layer outputs"),
    "quantise": ("xsagpt.eval.quantise", "HellaSwag and loss with attention logits of few bits"),
    "hallucination": ("xsagpt.eval.hallucination", "whether summaries keep to their source"),
    "translation": ("xsagpt.translation.train", "train an encoder-decoder on sentence pairs"),
    "translate": ("xsagpt.translation.translate", "translate a line or a file with one"),
    "bleu": ("xsagpt.eval.bleu", "its BLEU, n-gram precisions and learned windows"),
    "export": ("xsagpt.weights.export", "a folder that transformers loads"),
    "fingerprint": ("xsagpt.weights.backfill", "record what the code of an older run computes"),
    "prepare": ("xsagpt.data.prepare", "tokenise a data set ahead of training"),
}


def main() -> NoReturn:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in COMMANDS:
        run(importlib.import_module(COMMANDS[name][0]).main, sys.argv[2:])
    if name not in ("-h", "--help", "--help=all", "--version"):
        sys.exit(f"error: {name} is not a command. The commands: {', '.join(COMMANDS)}")
    listing = "".join(f"\n  {command:<15}{summary}" for command, (_, summary) in COMMANDS.items())
    print(xsagpt.__version__ if name == "--version" else f"{__doc__}\n{listing}")
    sys.exit(0)


if __name__ == "__main__":
    main()
