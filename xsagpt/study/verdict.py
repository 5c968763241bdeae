"""Is this attention better? Check it, tune both arms, train the seeds, and say so in a paragraph.

    python -m xsagpt verdict gate
    python -m xsagpt verdict xsa+gate --against=xsa --dataset=my_text/
    python -m xsagpt verdict xsa,xsa_gate=True --recipe=paper --ladder

Config files after the mode set the size, and the recipe is laid over them. Flags win over both.
The same command continues, and the next idea reuses the baseline's runs.
"""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_type_hints

from filelock import FileLock, Timeout

from xsagpt import cli
from xsagpt.arguments import (
    Layer,
    build,
    find_config,
    merge,
    read_config,
    show_help,
    split_arguments,
)
from xsagpt.checks.check import Unsound
from xsagpt.configurator import with_role
from xsagpt.console import SettingError, notice
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.shards import Corpus
from xsagpt.files import digest
from xsagpt.runs.record import locate_weights
from xsagpt.study import figures, ladder, launch, sentences, snapshot
from xsagpt.study.grid import KINDS, folder_name
from xsagpt.study.report import Report
from xsagpt.study.results import read_runs
from xsagpt.study.sweeps import Sweep, SweepOptions

WIDTHS = (48, 64, 96)
RATE_FOR_BYTES = 0.028  # on stdlib the modern recipe is best here, and not at its own rate
RECIPES = {"modern": "the modern recipe", "paper": "the XSA paper's recipe"}


@dataclass(kw_only=True)
class Options:
    against: str = "sa"  # the baseline, written as the mode is
    recipe: Literal["modern", "paper"] = "modern"  # paper: the XSA paper's network, and AdamW
    seeds: int = 8  # choose before you look: adding more until it tells gives false verdicts
    ladder: bool = False  # at three sizes, which takes hours on a laptop
    widths: tuple[int, ...] | None = None  # of the ladder; None: 48, 64 and 96
    tune: dict[str, Any] = field(default_factory=dict)  # empty: learning_rate, halved and doubled
    tune_seeds: tuple[int, ...] = SweepOptions.tune_seeds  # of the trials; none from 1 to `seeds`
    jobs: int | None = None  # runs at a time; None: one for each GPU, or each core
    out_dir: str = "out/verdict"  # holds a folder for each data set and recipe

    def check(self) -> None:
        if self.seeds < 2:
            raise ValueError(f"seeds={self.seeds} gives no interval: it must be 2 or more")
        if self.widths is not None and len(set(self.widths)) < 3:
            raise ValueError(f"widths={self.widths} must hold three sizes or more")


def read_arm(text: str) -> dict[str, str]:
    """A mode, and after it any settings that only this arm has: xsa,xsa_gate=True."""
    mode, *settings = re.split(r",(?=\w+=)", text)
    return {"attn_mode": mode} | dict(setting.split("=", 1) for setting in settings)


def shared_settings(files: list[str], flags: dict[str, Any], recipe: str) -> dict[str, Any]:
    """What both arms have."""
    own = [layer for name in files for layer in read_config(find_config(name))]
    layers = [*read_config(find_config("study/verdict")), *own]
    layers += read_config(find_config("base/modern")) if recipe == "modern" else []
    of_a_sweep = [*get_type_hints(SweepOptions), "out_dir"]
    layers = [(at, {k: v for k, v in layer.items() if k not in of_a_sweep}) for at, layer in layers]
    given = merge([*layers, ("", flags)], KINDS)
    chose_tokenizer = "tokenizer" in flags or any("tokenizer" in layer for _, layer in own)
    if given["dataset"] == "stdlib" and not chose_tokenizer:
        given["tokenizer"] = "bytes"  # which needs no download
        if recipe == "modern" and "learning_rate" not in flags:
            given["learning_rate"] = RATE_FOR_BYTES
    return given


def plan(mode: str, files: list[str], flags: dict[str, Any], o: Options) -> Sweep:
    """Every idea that is tried with the same data and recipe joins the same sweep."""
    if mode == o.against:
        raise SettingError(f"{mode} is the baseline. Name another mode, or give --against.")
    given, flags = shared_settings(files, flags, o.recipe), dict(flags)
    tune, arms = o.tune, {name: read_arm(name) for name in (o.against, mode)}
    if not tune:
        flags.pop("learning_rate", None)  # it is the middle of the range instead
        tune = {"learning_rate": [given["learning_rate"] * factor for factor in (0.5, 1, 2)]}
    axes: dict[str, Any] = {}
    if o.ladder or o.widths:
        axes["width"] = ladder.sizes(o.widths or WIDTHS, given["block_size"])
    axes["attn_mode"] = arms
    if twice := {name for arm in arms.values() for name in arm} & {*flags, *tune, "seed"}:
        raise SettingError(f"{min(twice)} is given for one arm, but also tuned or set for both")
    if "width" in axes and (fixed := flags.keys() & {"n_embd", "n_layer", "n_head", "head_dim"}):
        raise SettingError(f"{min(fixed)} is set by the ladder. Choose its sizes with --widths.")

    data = locate_weights(given["dataset"])  # one spelling for a path
    matters = {name: value for name, value in given.items() if name not in with_role("free")}
    key = digest([matters | {"dataset": data}, repr(tune), list(axes)])
    name = re.sub(r"[^\w.]+", "_", Path(data).name)[:40]
    root = Path(o.out_dir, f"{o.recipe}-{name}-{key[:8]}")
    grid = axes | {"seed": range(1, o.seeds + 1)}
    options = {"grid": grid, "tune": tune, "tune_seeds": o.tune_seeds, "jobs": o.jobs}
    layers: list[Layer] = [("", given), ("", flags | options | {"out_dir": str(root)})]
    return Sweep(layers)


def check(sweep: Sweep) -> None:
    """Before any run: the networks, and the data, of which each run speaks only in its own log."""
    for cell in sweep.cells:
        if reason := launch.refusal(cell.settings):
            raise Unsound(f"{reason} Nothing was trained.")
    if sweep.first:
        s = sweep.settings
        with closing(Corpus(open_index(s, pin_revision(s)), s)) as corpus:
            corpus.validation(s.block_size)
            print(corpus.describe(), flush=True)


def paragraph(report: Report, recipe: str) -> str:
    c = report.comparisons[-1]  # the largest size
    if c.withheld:
        return sentences.verdict(c)
    run = c.pairs[0][1]
    parameters, tokens = (sentences.count(run.used[name]) for name in ("parameters", "tokens"))
    text = run.settings["dataset"] + f", which took {run.passes} passes over it" * (run.passes > 1)
    seen = (
        f"This was seen with {RECIPES[recipe]}, at {parameters} non-embedding parameters and "
        f"{tokens} tokens of {text}, and says nothing of larger models."
    )
    scale = map(sentences.scale, report.series)
    return " ".join([sentences.verdict(c), sentences.cost(c), sentences.tuned(c), *scale, seen])


def conclude(sweep: Sweep, mode: str, o: Options) -> None:
    """From the runs that this command asked for, and no others that the folder holds."""
    runs = {run.folder: run for run in read_runs(sweep.root)}
    report = Report([runs[cell.folder] for cell in sweep.cells], "attn_mode", o.against)
    folder = sweep.root / "reports" / folder_name({"arm": mode, "against": o.against})
    said = paragraph(report, o.recipe)
    print()
    report.write(folder, f"{mode} against {o.against}", paragraph=said)
    figures.draw_verdict(report.comparisons[-1], report.series, folder / "verdict.png")
    notes = [f"- {c.name}: {note}" for c in report.comparisons for note in c.notes]
    print(f"report: {folder / 'report.md'}", *notes, "", said, sep="\n")


def main(argv: Sequence[str]) -> int:
    show_help(Options, argv, f"{__doc__}It also takes the settings of train.py.\n")
    own = get_type_hints(Options)
    words, texts = split_arguments(argv, KINDS | own)
    flags = merge([("", texts)], KINDS | own)
    o = build(Options, {name: flags.pop(name) for name in own if name in flags})
    words = [flags.pop("attn_mode"), *words] if "attn_mode" in flags else words
    if not words or not words[0]:
        raise SettingError(
            "name the attention to judge: xsagpt verdict gate, or MODE=gate for make"
        )
    mode, *files = words
    sweep = plan(mode, files, flags, o)
    if sweep.settings.dry_run:
        sweep.show_costs()
        return 0
    snapshot.share_with_job(sweep.root, ["xsagpt.study.verdict", *argv])
    check(sweep)

    with ExitStack() as stack:
        if os.environ.get("RANK", "0") == "0":
            lock = FileLock(sweep.root / ".verdict.lock")
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                notice(f"waiting for another verdict, which shares the baseline in {sweep.root}")
                stack.enter_context(lock)
            print(f"{mode} against {o.against}, in {sweep.root}", flush=True)
        status = sweep.run()
        if sweep.first and status == 0:
            conclude(sweep, mode, o)
        elif sweep.first and status == 1:
            print(f"There is no verdict on {mode}, because not all of its runs have finished.")
    return status


if __name__ == "__main__":
    cli.run(main)
