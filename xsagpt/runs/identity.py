"""May these weights be used with today's code? Judged by what the code computes.

Whether two losses may be compared is a stricter question, which comparable.py answers.
"""

import os
import shlex
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import xxhash

from xsagpt import pinned
from xsagpt.checks import fingerprint
from xsagpt.console import UserError, notice
from xsagpt.files import digest, read_json
from xsagpt.legacy import released
from xsagpt.model import ATTENTION, GPT, GPTConfig
from xsagpt.source import code, comparable
from xsagpt.task import task_of

T = TypeVar("T")
KNOWN: dict[Any, Any] = {}  # the seeds of an arm share their trials
REUSED = f"the result is used only because {pinned.VARIABLE}={pinned.CURRENT} asks for that"


class Finding(NamedTuple):
    # unsure: edited, and no difference was found. unknown: model.py cannot build this network.
    state: Literal["current", "unsure", "stale", "unknown"]
    reason: str = ""
    copy: Path | None = None  # of the model.py that made it, if XSAGPT_CODE can import that

    @property
    def usable(self) -> bool:
        return self.state in ("current", "unsure")


def remembered(key: Any, compute: Callable[[], T]) -> T:
    """Until a class is replaced or patched, or an idea's file is read again, as in a notebook."""
    classes = (GPT, *(code.TABLE.classes if code.TABLE else ATTENTION).values())
    methods = tuple(value for cls in classes for value in vars(cls).values() if callable(value))
    key = digest(key), classes, methods, code.TABLE and code.TABLE.readings, Path.cwd()
    if key not in KNOWN:
        KNOWN[key] = compute()
    return KNOWN[key]


def model_digest() -> str:
    return xxhash.xxh3_128_hexdigest(code.network_sources()["model.py"])


def text_digest(attn_mode: str = "sa") -> str:
    """Of the files that a run keeps a copy of."""
    ideas = code.idea_sources(attn_mode)
    sources = (code.network_sources() | ideas).values()
    return digest([*map(xxhash.xxh3_128_hexdigest, sources), *ideas])


def identify(config: GPTConfig) -> dict[str, Any]:
    """What a run or an export stores, as "code" in its config.json."""
    network, mode = task_of(config).stand_in, config.attn_mode
    return {
        "text": text_digest(mode),
        "self_contained": code.self_contained(mode) and network is GPT,
        "own": comparable.own_code(mode),
        "shared": comparable.shared_code(),
        "ideas": code.origins(mode),
        "config": asdict(config),
        "fingerprint": remembered(asdict(config), lambda: fingerprint.take(network, config)),
    }


def stored_config(stored: dict[str, Any], folder: Path | None = None) -> GPTConfig:
    """Without the fields that have been removed since. `examine` sees whether they mattered."""
    kind = task_of(stored).config
    names = {field.name for field in fields(kind)}
    given: Any = {
        k: tuple(v) if isinstance(v, list) else v for k, v in stored.items() if k in names
    }
    if folder and "attn_mode" in given:
        given["attn_mode"] = code.located(given["attn_mode"], folder)
    return kind(**given)


def departure(stored: dict[str, Any], config: GPTConfig) -> str | None:
    return remembered([stored, asdict(config)], lambda: fingerprint.difference(stored, config))


def network_of(record: dict[str, Any], folder: Path, attn_mode: str | None) -> GPTConfig:
    """Given `attn_mode`, with the files that the user has just named for it."""
    made_by = record.get("code") or read_json(folder / "code.json")
    stored = made_by.get("config") or record.get("model") or record["settings"]
    if attn_mode and same_mode(record, attn_mode):
        return stored_config(stored | {"attn_mode": attn_mode})
    return stored_config(stored, folder)


def same_mode(record: dict[str, Any], attn_mode: str) -> bool:
    """Two spellings of one path are the same."""
    theirs = record["settings"]["attn_mode"]
    from_root = code.with_files(theirs, code.stored_origins(record))
    return attn_mode == theirs or from_root == code.with_files(attn_mode, code.origins(attn_mode))


def examine(record: dict[str, Any], folder: Path, attn_mode: str | None = None) -> Finding:
    """`record` is the config.json of the run or export in `folder`. Runs none of their code."""
    recorded = record.get("code")
    made_by = recorded or read_json(folder / "code.json")
    copy = folder / recorded.get("copy", "model.py") if recorded else None
    if not recorded and (folder / "ops.py").exists():  # an export of the second release
        copy = folder / "model.py"
    try:
        config = network_of(record, folder, attn_mode)
    except (TypeError, ValueError) as error:
        return Finding("unknown", f"model.py cannot build its network ({error})", copy)
    mode = config.attn_mode
    if not made_by:
        return Finding(*released.examine(record, folder, config, stored_departure), copy)

    same_text = made_by.get("text") == text_digest(mode)
    if same_text and made_by["self_contained"] and code.self_contained(mode):
        return Finding("current")
    if how := departure(made_by["fingerprint"], config):
        if same_text:
            return Finding("stale", f"code that model.py does not hold has changed: {how}")
        return Finding("stale", f"{mode} has been edited: {how}", copy)
    if same_text or reads_the_same(made_by, mode):
        return Finding("current")
    edited = f"code that {mode} uses has been edited"
    if "disturbed" not in [trial["kind"] for trial in made_by["fingerprint"]["trials"]]:
        return Finding("stale", f"{edited}, and no small copy of it runs on a CPU", copy)
    if not recorded or released.made(record):  # backfilled, or all the edits are ours
        return Finding("current")
    return Finding("unsure", f"{edited}; a small copy still computes the same")


def stored_departure(entry: dict[str, Any]) -> str | None:
    return departure(entry["fingerprint"], stored_config(entry["config"]))


def reads_the_same(made_by: dict[str, Any], attn_mode: str) -> bool:
    """Whether the network's code is the same, but for comments and other ideas."""
    then, now = made_by.get("shared", {}), comparable.shared_code()
    network = [f"xsagpt.{name}" for name in pinned.network_paths()]
    same = all(then.get(name) == now[name] for name in network)
    return same and made_by["own"] == comparable.own_code(attn_mode)


def examine_result(record: dict[str, Any], folder: Path, attn_mode: str | None = None) -> Finding:
    """As `examine`, but for a run's losses, which any edit to the idea's own code makes stale."""
    found = examine(record, folder, attn_mode)
    if not found.usable:
        return found
    mode, made_by = network_of(record, folder, attn_mode).attn_mode, record.get("code", {})
    if "own" in made_by:
        versions = {made_by["own"], *(then["own"] for then in made_by.get("earlier", ()))}
        edited = versions != {comparable.own_code(mode)}
    else:
        edited = released.own_code_edited(record, folder, mode)
    if edited and reusing():
        return Finding("unsure", f"its code has been edited, and {REUSED}")
    return Finding("stale", f"the code of {mode} has been edited") if edited else found


def reusing() -> bool:
    return os.environ.get(pinned.VARIABLE) == pinned.CURRENT


def require_current(finding: Finding, name: str, folder: Path) -> None:
    """Before saved weights are used with today's code."""
    if finding.state == "unsure":
        notice(f"{name}: {finding.reason}")
    elif finding.state == "stale" and reusing():
        notice(f"{name} was trained with other code ({finding.reason}); using today's, as asked")
    elif not finding.usable:
        remedy = f"Put back the code that it was trained with; see the model.py in {folder}."
        if finding.copy and finding.copy.exists():
            choice = f"{pinned.VARIABLE}={shlex.quote(str(finding.copy))}"
            remedy = f"To run the code that it was trained with, put {choice} before the command."
        if finding.state == "stale":
            remedy += f" To use its weights with today's code: {pinned.VARIABLE}={pinned.CURRENT}."
        raise UserError(f"{name} was trained with other code: {finding.reason}. {remedy}")
