"""Is a result still that of the code at hand? Judged by what the code computes."""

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
from xsagpt.model import ATTENTION, GPT, GPTConfig
from xsagpt.networks import config_class, stand_in_for, translates
from xsagpt.runs import definitions, released
from xsagpt.runs.code import network_sources, self_contained

T = TypeVar("T")
KNOWN: dict[Any, Any] = {}  # the seeds of an arm share their trials


class Finding(NamedTuple):
    # unsure: edited, and no difference was found. unknown: model.py cannot build this network.
    state: Literal["current", "unsure", "stale", "unknown"]
    reason: str = ""
    copy: Path | None = None  # of the model.py that made it, if XSAGPT_CODE can import that

    @property
    def usable(self) -> bool:
        return self.state in ("current", "unsure")


def remembered(key: Any, compute: Callable[[], T]) -> T:
    """Until a class is replaced or patched, as in a notebook."""
    classes = (GPT, *ATTENTION.values())
    methods = tuple(value for cls in classes for value in vars(cls).values() if callable(value))
    key = digest(key), classes, methods
    if key not in KNOWN:
        KNOWN[key] = compute()
    return KNOWN[key]


def model_digest() -> str:
    return xxhash.xxh3_128_hexdigest(network_sources()["model.py"])


def text_digest() -> str:
    return digest([xxhash.xxh3_128_hexdigest(source) for source in network_sources().values()])


def own_definitions(attn_mode: str) -> dict[str, str]:
    sources = network_sources().values()
    return remembered([attn_mode, text_digest()], lambda: definitions.used_by(attn_mode, sources))


def identify(config: GPTConfig) -> dict[str, Any]:
    """What a run or an export stores, as "code" in its config.json."""
    network = stand_in_for(config)
    return {
        "text": text_digest(),
        "self_contained": self_contained() and not translates(config),
        "definitions": digest(own_definitions(config.attn_mode)),
        "config": asdict(config),
        "fingerprint": remembered(asdict(config), lambda: fingerprint.take(network, config)),
    }


def stored_config(stored: dict[str, Any]) -> GPTConfig:
    """Without the fields that have been removed since. `examine` sees whether they mattered."""
    kind = config_class(stored)
    names = {field.name for field in fields(kind)}
    given: Any = {
        k: tuple(v) if isinstance(v, list) else v for k, v in stored.items() if k in names
    }
    return kind(**given)


def departure(stored: dict[str, Any], config: GPTConfig) -> str | None:
    return remembered([stored, asdict(config)], lambda: fingerprint.difference(stored, config))


def examine(record: dict[str, Any], folder: Path) -> Finding:
    """`record` is the config.json of the run or export in `folder`. Runs none of their code."""
    recorded = record.get("code")
    code = recorded or read_json(folder / "code.json")
    copy = folder / recorded.get("copy", "model.py") if recorded else None
    try:
        config = stored_config(code.get("config") or record.get("model") or record["settings"])
    except (TypeError, ValueError) as error:
        return Finding("unknown", f"model.py cannot build its network ({error})", copy)
    if not code:
        return examine_released(record, folder, config)

    same_text = code.get("text") == text_digest()
    if same_text and code["self_contained"] and self_contained():
        return Finding("current")
    if how := departure(code["fingerprint"], config):
        if same_text:
            return Finding("stale", f"code that model.py does not hold has changed: {how}")
        return Finding("stale", f"{config.attn_mode} has been edited: {how}", copy)
    if code.get("definitions") == digest(own_definitions(config.attn_mode)):
        return Finding("current")
    edited = f"code that {config.attn_mode} uses has been edited"
    if "disturbed" not in [trial["kind"] for trial in code["fingerprint"]["trials"]]:
        return Finding("stale", f"{edited}, and no small copy of it runs on a CPU", copy)
    if not recorded:  # `xsagpt fingerprint` has been run on it, to end just this doubt
        return Finding("current")
    return Finding("unsure", f"{edited}; a small copy still computes the same")


def examine_released(record: dict[str, Any], folder: Path, config: GPTConfig) -> Finding:
    """Version 0.1.0 took no fingerprint. Its own code's are known; a user's edits are read."""
    mode, edits = config.attn_mode, released.edits(record, folder, config.attn_mode)
    settle = f"`xsagpt fingerprint {shlex.quote(str(folder))}` runs its model.py to find out"
    if lost := [
        name for name, was in (edits or {}).items() if own_definitions(mode).get(name) != was
    ]:
        return Finding("stale", f"{lost[-1]} has been edited, and may compute otherwise: {settle}")
    if not released.redefines(edits or {}):
        for stored in released.fingerprints(config):
            if how := departure(stored["fingerprint"], stored_config(stored["config"])):
                return Finding("stale", f"{mode} has been edited: {how}")
    if edits is None:
        return Finding("unsure", "it has no record of its code, so an edit could go unseen")
    if edits:
        return Finding("unsure", f"its own code reads the same, but was not tried: {settle}")
    return Finding("current")


def require_current(finding: Finding, name: str, folder: Path) -> None:
    """Before saved weights are used with today's code."""
    anyway = os.environ.get(pinned.VARIABLE) == pinned.CURRENT
    if finding.state == "unsure":
        notice(f"{name}: {finding.reason}")
    elif finding.state == "stale" and anyway:
        notice(f"{name} was trained with other code ({finding.reason}); using today's, as asked")
    elif not finding.usable:
        remedy = f"Put back the code that it was trained with; see the model.py in {folder}."
        if finding.copy and finding.copy.exists():
            choice = f"{pinned.VARIABLE}={shlex.quote(str(finding.copy))}"
            remedy = f"To run the code that it was trained with, put {choice} before the command."
        if finding.state == "stale":
            remedy += f" To use its weights with today's code: {pinned.VARIABLE}={pinned.CURRENT}."
        raise UserError(f"{name} was trained with other code: {finding.reason}. {remedy}")
