"""xsagpt COMMAND [arguments]. Every command takes --help."""

import importlib
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import xsagpt
from xsagpt.console import SettingError, UserError

COMMANDS = {
    "train": ("xsagpt.train", "train a model, or continue a run"),
    "sample": ("xsagpt.sample", "text from a trained model"),
    "bench": ("xsagpt.bench", "measure speed and memory"),
    "sweep": ("xsagpt.sweep", "train a grid of paired runs"),
    "verdict": ("xsagpt.verdict.command", "is this attention better? Trains it, and says"),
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


def run(
    command: Callable[[Sequence[str]], int | None], argv: Sequence[str] | None = None
) -> NoReturn:
    """Run a script's main. What the user can put right is one line, not a traceback."""
    try:
        sys.exit(command(sys.argv[1:] if argv is None else argv))
    except (UserError, SettingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "status", 1))
    except ValueError as error:  # the network's files cannot import UserError: exports carry them
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        file, in_an_idea = Path(frame.f_code.co_filename), "__source__" in frame.f_globals
        if not in_an_idea and frame.f_globals.get("__package__") not in ("xsagpt", "xsagpt.net"):
            raise
        print(f"error: {error} ({file.name}, line {line})", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def main() -> NoReturn:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in COMMANDS:
        run(importlib.import_module(COMMANDS[name][0]).main, sys.argv[2:])
    if name not in ("-h", "--help", "--version"):
        sys.exit(f"error: {name} is not a command. The commands: {', '.join(COMMANDS)}")
    listing = "".join(f"\n  {command:<15}{summary}" for command, (_, summary) in COMMANDS.items())
    print(xsagpt.__version__ if name == "--version" else f"{__doc__}\n{listing}")
    sys.exit(0)
