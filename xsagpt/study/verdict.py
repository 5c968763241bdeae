"""Is this attention better? Check it, tune both arms, train the seeds, and say so in a paragraph.

    python -m xsagpt verdict gate
    python -m xsagpt verdict xsa+gate --against=xsa --dataset=my_text/
    python -m xsagpt verdict xsa,xsa_gate=True --recipe=paper --ladder

Config files after the mode set the size, and the recipe is laid over them. Flags win over both.
The same command continues, and the next idea reuses the baseline's runs.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, get_type_hints

from filelock import FileLock, Timeout

from xsagpt import cli
from xsagpt.arguments import (
    PRESETS,
    Layer,
    build,
    declared_options,
    find_config,
    merge,
    read_config,
    show_help,
    split_arguments,
)
from xsagpt.checks.check import Unsound
from xsagpt.configurator import Settings, with_role
from xsagpt.console import SettingError, notice
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.shards import Corpus
from xsagpt.files import check_writable, digest, save_json
from xsagpt.overwriting import check_outputs
from xsagpt.runs.record import locate_weights
from xsagpt.study import figures, ladder, launch, old_reports, sentences, snapshot
from xsagpt.study.comparison import Comparison
from xsagpt.study.grid import KINDS, folder_name
from xsagpt.study.report import Report
from xsagpt.study.results import read_runs
from xsagpt.study.sweeps import Sweep, SweepOptions
from xsagpt.training import costs

WIDTHS = (48, 64, 96)
RATE_FOR_BYTES = 0.028  # on stdlib the modern recipe is best here, and not at its own rate
RECIPES = {"modern": "the modern recipe", "paper": "the XSA paper's recipe"}
TOKENS_PER_PARAMETER = 20  # Chinchilla's rule, here for the non-embedding parameters
UNFINISHED = "Its runs have not all finished."
NOT_TAKEN = {  # flags of train.py and sweep.py, and what to do instead
    "seed": "It trains seeds 1 to N: give --seeds=N.",
    "grid": "It compares one mode with one baseline (--against). For a grid, use sweep.py.",
    "cell": "To train one cell of a grid, use sweep.py.",
    "tune_extensions": "Give a wider range with --tune, or use sweep.py.",
}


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
    json: str | None = None  # also write the verdict to this file, for a program to read

    def check(self) -> None:
        if self.seeds < 2:
            raise ValueError(f"seeds={self.seeds} gives no interval: it must be 2 or more")
        if self.widths is not None and len(set(self.widths)) < 3:
            raise ValueError(f"widths={self.widths} must hold three sizes or more")


def read_arm(text: str) -> dict[str, str]:
    """A mode, and after it any settings that only this arm has: xsa,xsa_gate=True."""
    mode, *settings = re.split(r",(?=\w+=)", text)
    return {"attn_mode": mode} | dict(setting.split("=", 1) for setting in settings)


def with_options(arm: str, flags: dict[str, Any]) -> str:
    """A flag for an idea's option joins that arm's name, so that the baseline's runs are reused."""
    own = read_arm(arm)
    names = sorted(flags.keys() & declared_options(own["attn_mode"]).keys() - own.keys())
    return ",".join([arm, *(f"{name}={flags[name]}" for name in names)])


def length_for_size(given: dict[str, Any], chosen: set[str]) -> dict[str, int]:
    """The presets of the paper's sizes all train on 105B tokens, and a verdict takes 28 runs. So
    their length follows the size here. `chosen` are the settings that the user has set."""
    steps = given["max_iters"]
    if "max_iters" not in chosen:
        shape = ("n_layer", "n_embd", "n_head", "head_dim", "block_size", "batch_size")
        batch = ("tokens_per_step", "gradient_accumulation_steps")
        s = build(Settings, {name: given[name] for name in (*shape, *batch) if name in given})
        parameters = costs.size_of(costs.skeleton(s)).non_embedding  # the same for every idea
        steps = min(steps, math.ceil(TOKENS_PER_PARAMETER * parameters / s.step_tokens))
    fitted = {
        "max_iters": steps,
        "warmup_iters": min(given["warmup_iters"], steps // 30),
        "eval_interval": min(given["eval_interval"], max(1, steps // 8)),
    }
    return {name: value for name, value in fitted.items() if name not in chosen}


def shared_settings(files: list[str], flags: dict[str, Any], recipe: str) -> dict[str, Any]:
    """What both arms have."""
    own = [layer for name in files for layer in read_config(find_config(name))]
    layers = [*read_config(find_config("study/verdict")), *own]
    layers += read_config(find_config("base/modern")) if recipe == "modern" else []
    of_a_sweep = [*get_type_hints(SweepOptions), "out_dir"]
    layers = [(at, {k: v for k, v in layer.items() if k not in of_a_sweep}) for at, layer in layers]
    given = merge([*layers, ("", flags)], KINDS)
    (_, of_the_paper), *_ = read_config(PRESETS / "base/recipe.py")
    chosen = set[str]()  # the settings whose last word is the user's
    for _, layer in [*own, ("", flags)]:
        chosen = chosen - layer.keys() if layer == of_the_paper else chosen | layer.keys()
    if given.get("languages") and "final_eval_tokens" not in chosen:
        raise SettingError("verdict judges language models. For translation, use sweep.py.")
    if any(layer == of_the_paper for _, layer in own):
        given |= length_for_size(given, chosen)
    if "final_eval_tokens" not in chosen:  # never less text for the verdict than for the curves
        per_batch = given["batch_size"] * given["block_size"]
        for_curves = given.get("eval_tokens") or given.get("eval_iters", 0) * per_batch
        given["final_eval_tokens"] = max(given["final_eval_tokens"], for_curves)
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
        if given["learning_rate"] <= 0:
            raise SettingError(f"learning_rate={given['learning_rate']} must be positive")
        flags.pop("learning_rate", None)  # it is the middle of the range instead
        tune = {"learning_rate": [given["learning_rate"] * factor for factor in (0.5, 1, 2)]}
    axes: dict[str, Any] = {}
    if o.ladder or o.widths:
        axes["width"] = ladder.sizes(o.widths or WIDTHS, given["block_size"])
    axes["attn_mode"] = arms
    of_one_arm = {name for arm in arms.values() for name in arm}
    if twice := of_one_arm & {*flags, *tune, "seed"}:
        raise SettingError(f"{min(twice)} is given for one arm, but also tuned or set for both")
    if of_both := of_one_arm & {"out_dir", "dry_run"}:
        raise SettingError(f"{min(of_both)} cannot be given for one arm. Give --{min(of_both)}.")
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
    sweep = Sweep(layers)
    for cell in sweep.cells:
        refuse_useless(cell.settings)
    if not all(cell.settings.model_check for cell in sweep.cells):
        notice("runs with model_check=False get no verdict, since a leak would look like a gain")
    return sweep


def refuse_useless(s: Settings) -> None:
    """Settings that train.py takes, but with which no verdict could come of the runs."""
    if not s.max_iters:
        raise SettingError("max_iters=0 trains nothing: a verdict needs one step or more")
    if s.init_from == "resume":
        raise SettingError("init_from=resume cannot start the runs. The same command continues.")


def mention_repeats(sweep: Sweep, mode: str, against: str) -> None:
    """As in `xsa,qk_norm=True`, under a recipe that gives qk_norm to both arms."""
    baseline, arm = (vars(cell.settings) for cell in sweep.cells[-2:])
    for name in sorted(read_arm(mode).keys() ^ read_arm(against).keys()):
        if name in arm and arm[name] == baseline[name]:
            notice(
                f"{name}={arm[name]} is given for one arm, but both have it, so it is not tested"
            )


def say_length(sweep: Sweep) -> None:
    """Of the baseline, at the largest size."""
    s = sweep.cells[-2].settings
    parameters, tokens = costs.size_of(costs.skeleton(s)).non_embedding, s.max_iters * s.step_tokens
    if sweep.first:
        print(
            f"A run trains {sentences.count(parameters)} non-embedding parameters on "
            f"{sentences.count(tokens)} tokens in {s.max_iters:,} steps, and is scored on up to "
            f"{sentences.count(s.final_eval_tokens or s.eval_tokens or 0)} held-out tokens.",
            flush=True,
        )
    if tokens < parameters:
        steps = math.ceil(TOKENS_PER_PARAMETER * parameters / s.step_tokens)
        notice(
            "that is less than one token for each parameter, so the verdict will be about the very "
            f"start of training. --max_iters={steps} gives {TOKENS_PER_PARAMETER} for each."
        )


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
    said = [sentences.verdict(c), sentences.cost(c), sentences.tuned(c)]
    said += map(sentences.scale, report.series)
    return " ".join([*said, sentences.trained_on(c, RECIPES[recipe])])


def why_unfinished(sweep: Sweep) -> str:
    """The first reason of each arm."""
    reasons: dict[str, str] = {}
    for cell in sweep.cells:
        if reason := sweep.reasons.get(cell.folder.name):
            arm, seed = cell.labels["attn_mode"], cell.labels["seed"]
            reasons.setdefault(arm, f"{arm}, seed {seed}: {reason.rstrip('.')}.")
    return " ".join(reasons.values()) or UNFINISHED


def report_folder(sweep: Sweep, mode: str, o: Options) -> Path:
    return sweep.root / "reports" / folder_name({"arm": mode, "against": o.against})


def write_json(mode: str, o: Options, sweep: Sweep, said: str, c: Comparison | None = None) -> None:
    """For --json. Without `c`, or if its verdict is withheld, the figures are null."""
    found = c.overall if c and not c.withheld else None
    cells = {cell.labels["attn_mode"]: cell for cell in sweep.cells}  # the largest size's
    planned = [asdict(cells[name].settings) for name in (mode, o.against)]
    ran = [run.settings for run in c.pairs[0]] if c and c.pairs else planned
    result = {
        "format": 1,
        "verdict": c.short_verdict if c else "can't tell",
        "arm": mode,
        "baseline": o.against,
        "margin": found and found.mean,
        "interval": found and [found.mean - found.half_width, found.mean + found.half_width],
        "p": c and c.corrected_p,
        "seeds": len(c.pairs) if c else 0,
        "recipe": o.recipe,
        "settings": {
            side: {name: value for name, value in each.items() if name not in ("seed", "out_dir")}
            for side, each in zip(("arm", "baseline"), ran, strict=True)
        },
        "notes": c.notes if c else [],
        "paragraph": said,
        "report": c and str(report_folder(sweep, mode, o) / "report.md"),
    }
    save_json(o.json, result)


def conclude(sweep: Sweep, mode: str, o: Options) -> None:
    """From the runs that this command asked for, and no others that the folder holds."""
    runs = {run.folder: run for run in read_runs(sweep.root)}
    report = Report([runs[cell.folder] for cell in sweep.cells], "attn_mode", o.against)
    folder, c = report_folder(sweep, mode, o), report.comparisons[-1]
    said = paragraph(report, o.recipe)
    print()
    report.write(folder, f"{mode} against {o.against}", paragraph=said)
    if c.pairs:
        figures.draw_verdict(c, report.series, folder / "verdict.png")
    write_json(mode, o, sweep, said, c)
    notes = [f"- {note}" for note in report.notes]
    print(f"report: {folder / 'report.md'}", *notes, "", said, sep="\n")


def withhold(sweep: Sweep, mode: str, o: Options, why: str) -> str:
    """Leave nothing in place that could be read as this command's verdict."""
    said = f"There is no verdict on {mode}. {why}"
    if sweep.first:
        old_reports.set_aside(report_folder(sweep, mode, o))
        write_json(mode, o, sweep, said)
    return said


@contextmanager
def turn(sweep: Sweep) -> Iterator[None]:
    """Verdicts that share a folder take turns, so that the baseline is trained once."""
    lock = FileLock(sweep.root / ".verdict.lock")
    if sweep.first:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            notice(f"waiting for another verdict, which shares the baseline in {sweep.root}")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def read_command(argv: Sequence[str]) -> tuple[str, list[str], dict[str, Any], Options]:
    """The mode, the config files, the flags for train.py, and this command's own options."""
    show_help(Options, argv, f"{__doc__}It also takes the settings of train.py.\n")
    own = get_type_hints(Options)
    words, texts = split_arguments(argv, KINDS | own | dict.fromkeys(NOT_TAKEN, str))
    if name := min(texts.keys() & NOT_TAKEN, default=""):
        raise SettingError(f"verdict does not take --{name}. {NOT_TAKEN[name]}")
    flags = merge([("", texts)], KINDS | own)
    o = build(Options, {name: flags.pop(name) for name in own if name in flags})
    words = [flags.pop("attn_mode"), *words] if "attn_mode" in flags else words
    if not words or not words[0]:
        raise SettingError(
            "name the attention to judge: xsagpt verdict gate, or MODE=gate for make"
        )
    mode, o.against = (with_options(arm, flags) for arm in (words[0], o.against))
    taken = read_arm(mode).keys() | read_arm(o.against).keys()
    return mode, words[1:], {k: v for k, v in flags.items() if k in KINDS or k not in taken}, o


def main(argv: Sequence[str]) -> int:
    mode, files, flags, o = read_command(argv)
    sweep = plan(mode, files, flags, o)
    say_length(sweep)
    mention_repeats(sweep, mode, o.against)
    if sweep.settings.dry_run:
        sweep.show_costs()
        return 0
    check_writable(report_folder(sweep, mode, o) / "report.md")
    inputs = [*(str(find_config(name)) for name in files), str(sweep.root)]
    corpora = {name for c in sweep.cells for name in (c.settings.dataset, *c.settings.val_datasets)}
    check_outputs(inputs, SimpleNamespace(json=o.json, dataset=corpora))
    snapshot.share_with_job(sweep.root, ["xsagpt.study.verdict", *argv])
    try:
        check(sweep)
    except Unsound as error:
        withhold(sweep, mode, o, str(error))
        raise

    with turn(sweep):
        sweep = Sweep(sweep.layers)  # another verdict may have tuned and trained the baseline since
        if sweep.first:
            print(f"{mode} against {o.against}, in {sweep.root}", flush=True)
            if any(cell.status() != "finished" for cell in sweep.cells):
                withhold(sweep, mode, o, UNFINISHED)  # now, in case this command is killed
        status = sweep.run()
        if sweep.first and status == 0:
            conclude(sweep, mode, o)
        elif sweep.first:
            print(withhold(sweep, mode, o, why_unfinished(sweep)))
    return status


if __name__ == "__main__":
    cli.run(main)
