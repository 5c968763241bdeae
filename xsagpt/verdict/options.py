"""What the user asks of a verdict."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_type_hints

from xsagpt.model import ATTENTION
from xsagpt.settings.arguments import build, declared_options, merge, show_help, split_arguments
from xsagpt.study.grid import KINDS
from xsagpt.system.console import SettingError

RECIPES = {"plain": "base/plain", "strong": "base/shifted"}
STAGES = (4, 8, 12)  # the seeds after which a verdict looks, and stops unless the answer is close
TESTS = len(RECIPES) * len(STAGES)  # a p-value is multiplied by this, whichever of them are made
NOT_TAKEN = {  # flags of train.py and sweep.py, and what to do instead
    "seed": "It trains seeds 1 to N: give --seeds=N.",
    "grid": "It compares one mode with one baseline (--against). For a grid, use sweep.py.",
    "cell": "To train one cell of a grid, use sweep.py.",
    "tune_extensions": "Give a wider range with --tune, or use sweep.py.",
}


@dataclass(kw_only=True)
class Options:
    against: str = "sa"  # an idea, or a commit such as HEAD; if not given, any winners kept so far
    confirm: bool | None = None  # judge a winner again on fresh seeds; None: unless with --hours
    recipe: str | None = None  # the baseline, plain or strong; None: both
    second_dataset: str | None = None  # None: stdlib, or stdlib-prose beside that; off: one text
    hours: float | None = None  # choose the seeds, the length and the size to fit so many hours
    seeds: int | None = None  # exactly so many; None: 4, and up to 12 while the answer is close
    side_runs: bool = False  # always test the skills, and compare at equal time and size
    ladder: bool = False  # at three sizes, which takes hours on a laptop
    widths: tuple[int, ...] | None = None  # of the ladder; None: 48, 64 and 96
    tune: dict[str, Any] | None = None  # setting: values; None: the rate, if the idea may need it
    tune_seeds: tuple[int, ...] | None = None  # tune learning_rate on these; none from 1 to `seeds`
    jobs: int | None = None  # runs at a time; None: one for each GPU, or each core
    out_dir: str = "out/verdict"  # holds a folder for each data set and recipe
    json: str | None = None  # also write the verdict to this file, for a program to read

    def check(self) -> None:
        if self.seeds is not None and self.seeds < 2:
            raise ValueError(f"seeds={self.seeds} gives no interval: it must be 2 or more")
        if self.confirm and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ValueError("--confirm trains one run on each GPU. Start it without torchrun.")
        if self.widths is not None and len(set(self.widths)) < 3:
            raise ValueError(f"widths={self.widths} must hold three sizes or more")
        if self.hours is not None and not self.hours > 0:
            raise ValueError(f"hours={self.hours} must be positive")
        if self.recipe not in (None, *RECIPES):
            raise ValueError(
                f"recipe={self.recipe} is not plain or strong. "
                "`xsagpt report FOLDER` reads the folders of shifted, modern and paper."
            )


class Request(NamedTuple):
    mode: str
    files: list[str]  # config files
    flags: dict[str, Any]  # settings of train.py
    options: Options
    recipe: str = "strong"  # a plan is for one recipe
    stage: int = 0  # of STAGES
    skills: bool = False  # train the skills too
    against_given: bool = False
    tried: str = ""  # what is new in it, for the ledger
    confirming: bool = False  # on the fresh seeds
    # For an edit. Its two arms have the same mode, and are planned one at a time.
    commit: str = ""  # the baseline's
    version: str = ""  # a digest of this arm's ideas, if the edit is in those
    watched: bool = False  # by study/watch.py

    @property
    def seeds(self) -> int:
        return self.options.seeds or STAGES[self.stage]

    @property
    def names(self) -> tuple[str, str]:
        """Of the arm and the baseline."""
        if self.commit:
            return "the edit", f"commit {self.commit[:7]}"
        return self.mode, self.options.against


def split_arm(text: str) -> tuple[str, dict[str, str]]:
    mode, *settings = re.split(r",(?=\w+=)", text)
    return mode, dict(setting.split("=", 1) for setting in settings)


def read_arm(text: str) -> dict[str, str]:
    """An idea, and after it any settings that only this arm has: xsa,xsa_gate=True."""
    mode, settings = split_arm(text)
    try:
        is_attention = all(map(ATTENTION.is_attention, ATTENTION.split(mode)))
    except ValueError as error:
        raise SettingError(str(error)) from None
    named = {"attn_mode": mode} if is_attention else {"attn_mode": "sa", "idea": mode}
    return named | settings


def with_options(request: Request) -> Request:
    """A flag for an idea's option joins that arm's name, so that the baseline's runs are reused."""
    flags = request.flags

    def named(arm: str) -> str:
        own = read_arm(arm)
        declared = declared_options(own["attn_mode"], own.get("idea"))
        names = sorted(flags.keys() & declared.keys() - own.keys())
        return ",".join([arm, *(f"{name}={flags[name]}" for name in names)])

    mode, against = named(request.mode), named(request.options.against)
    taken = read_arm(mode).keys() | read_arm(against).keys()
    return request._replace(
        mode=mode,
        flags={name: value for name, value in flags.items() if name in KINDS or name not in taken},
        options=replace(request.options, against=against),
    )


def read_command(argv: Sequence[str], usage: str = "") -> Request:
    show_help(Options, argv, f"{usage}It also takes the settings of train.py.\n")
    own = get_type_hints(Options)
    words, texts = split_arguments(argv, KINDS | own | dict.fromkeys(NOT_TAKEN, str))
    if name := min(texts.keys() & NOT_TAKEN, default=""):
        raise SettingError(f"verdict does not take --{name}. {NOT_TAKEN[name]}")
    flags = merge([("", texts)], KINDS | own)
    o = build(Options, {name: flags.pop(name) for name in own if name in flags})
    words = [flags.pop("attn_mode"), *words] if "attn_mode" in flags else words
    words = words or [flags.pop("idea", "")]
    return Request(words[0], words[1:], flags, o, against_given="against" in texts)
