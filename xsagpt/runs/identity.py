"""May these weights be used with today's code? Judged by what the code computes.

Whether two losses may be compared is a stricter question, which source/comparable.py answers.
"""

import os
import shlex
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from xsagpt import CODE_VARIABLE, CURRENT
from xsagpt.checks import fingerprint
from xsagpt.model import ATTENTION, GPT, Architecture, GPTConfig
from xsagpt.settings.plugins import claimed, stand_in_for
from xsagpt.source import code, comparable, paths, tree
from xsagpt.system.console import UserError, notice
from xsagpt.system.files import digest

T = TypeVar("T")
Record = dict[str, Any]  # the config.json of a run or an export
KNOWN: dict[Any, Any] = {}  # the seeds of an arm share their trials
REUSED = f"the result is used only because {CODE_VARIABLE}={CURRENT} asks for that"


class Finding(NamedTuple):
    # reused: stale, but the user wants it. unknown: today's code cannot build this network.
    state: Literal["current", "reused", "stale", "unknown"]
    reason: str = ""

    @property
    def usable(self) -> bool:
        return self.state in ("current", "reused")


def reusing() -> bool:
    return os.environ.get(CODE_VARIABLE) == CURRENT


def remembered(key: Any, compute: Callable[[], T]) -> T:
    """Until a class is replaced or patched, or an idea's file is read again, as in a notebook."""
    classes = (GPT, *ATTENTION.classes.values())
    methods = tuple(value for cls in classes for value in vars(cls).values() if callable(value))
    key = digest(key), classes, methods, ATTENTION.readings, Path.cwd()
    if key not in KNOWN:
        KNOWN[key] = compute()
    return KNOWN[key]


def identify(config: GPTConfig) -> dict[str, Any]:
    """What a run or an export stores, as "code" in its config.json."""
    network = stand_in_for(config)
    return {
        "shared": comparable.shared_code(),
        "own": comparable.own_code(config),
        "earlier": [],  # both of those, up to each step at which the run went on under an edit
        "ideas": paths.origins(config),
        "copy": "code",
        "config": asdict(config),
        "fingerprint": remembered(asdict(config), lambda: fingerprint.take(network, config)),
    }


def stored_config(stored: dict[str, Any], folder: Path | None = None) -> GPTConfig:
    """Without the fields that have been removed since. `examine` sees whether they mattered."""
    kind = claimed(stored)[0].config_class()
    names = {field.name for field in fields(kind)}
    given: Any = {
        k: tuple(v) if isinstance(v, list) else v for k, v in stored.items() if k in names
    }
    return kind(**paths.located(given, folder) if folder else given)


def network_of(record: Record, folder: Path, asked: Architecture | None) -> GPTConfig:
    """With the ideas' paths as the user has just spelled them in `asked`, if they are the run's."""
    stored = record["code"]["config"]
    if asked and (spelled := paths.respelled(record, asked)):
        return stored_config(stored | spelled)
    return stored_config(stored, folder)


def examine(record: Record, folder: Path, asked: Architecture | None = None) -> Finding:
    """Of the run or the export in `folder`. Runs none of the code that lies there."""
    try:
        config = network_of(record, folder, asked)
    except (TypeError, ValueError) as error:
        return Finding("unknown", f"model.py cannot build its network ({error})")
    then, now, label = record["code"], comparable.shared_code(), config.label
    same_text = then["own"] == comparable.own_code(config) and all(
        then["shared"].get(name) == now[name] for name in tree.network(code.RUNNING)
    )
    if same_text and code.self_contained(config):
        return Finding("current")
    stored = then["fingerprint"]
    if how := remembered([stored, asdict(config)], lambda: fingerprint.difference(stored, config)):
        return Finding("stale", f"{label} has been edited: {how}")
    if same_text or stored["trials"]:
        return Finding("current")
    if comparable.older_release(record) == 1:
        command = f"xsagpt fingerprint {shlex.quote(str(folder))}"
        return Finding("stale", f"it has no fingerprint. `{command}` runs its model.py to take one")
    return Finding("stale", f"{label} has been edited, and no small copy of it runs on a CPU")


def examine_result(record: Record, folder: Path, asked: Architecture | None = None) -> Finding:
    """As `examine`, but for a run's losses, which any edit to its ideas' files makes stale."""
    if not (found := examine(record, folder, asked)).usable:
        return found
    config = network_of(record, folder, asked)
    if not comparable.own_edited(record, config):
        return found
    if reusing():
        return Finding("reused", f"its code has been edited, and {REUSED}")
    return Finding("stale", f"the code of {config.label} has been edited")


def require_current(
    record: Record, folder: Path, name: str, asked: Architecture | None = None
) -> None:
    """Before saved weights are used with today's code."""
    found = examine(record, folder, asked)
    if found.state == "stale" and reusing():
        notice(f"{name} was trained with other code ({found.reason}); using today's, as asked")
    elif not found.usable:
        copy = record["code"]["copy"]
        choice = f"{CODE_VARIABLE}={shlex.quote(str(folder if copy == 'code' else folder / copy))}"
        remedy = f"To run the code that it was trained with, put {choice} before the command."
        if comparable.older_release(record):
            remedy = (
                f"An older release trained it: {choice} brings back its ideas' files, but an edit "
                f"in {folder / 'model.py'} must be made again in today's model.py."
            )
        if found.state == "stale":
            remedy += f" To use its weights with today's code: {CODE_VARIABLE}={CURRENT}."
        raise UserError(f"{name} was trained with other code: {found.reason}. {remedy}")
