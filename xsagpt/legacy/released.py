"""What the first two releases computed, for their runs and exports that took no fingerprint.

released.json and released-2.json hold the digests of each one's definitions, and fingerprints
taken from it: of each variant and each option that it added. They never change.
"""

import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from xsagpt.files import file_digest, read_json
from xsagpt.legacy import definitions
from xsagpt.model import ATTENTION, GPTConfig
from xsagpt.modes import parts_of
from xsagpt.source import code, comparable, syntax

Entry = dict[str, Any]  # a config, and its fingerprint


@cache
def table(release: int = 1) -> dict[str, Any]:
    return read_json(Path(__file__).with_name(f"released{'-2' * (release == 2)}.json"))


def made(record: dict[str, Any]) -> bool:
    """Whether a release's own model.py, unedited, made this."""
    return record.get("model_digest") in (table(1)["model_digest"], table(2)["model_digest"])


def saved_model(record: dict[str, Any], folder: Path) -> Path | None:
    """The copy of model.py that a run was last trained with."""
    copies = sorted(folder.glob("model*.py"))
    return next((copy for copy in copies if file_digest(copy) == record.get("model_digest")), None)


def edits(record: dict[str, Any], folder: Path, attn_mode: str) -> dict[str, str] | None:
    """The definitions that the run used and the release lacked. None if there is no telling."""
    entries = {f"ATTENTION[{part!r}]" for part in parts_of(attn_mode, ATTENTION)}
    if made(record):
        return {} if entries <= table(2)["definitions"].keys() else None
    if copy := saved_model(record, folder):
        with suppress(SyntaxError, ValueError):
            if entries <= (used := definitions.used_by(attn_mode, [copy.read_bytes()])).keys():
                theirs = {*table(1)["definitions"].items(), *table(2)["definitions"].items()}
                return dict(item for item in used.items() if item not in theirs)
    return None


def fingerprints(config: GPTConfig) -> list[Entry]:
    """Those of the run's variants, at the smallest size that covers it, and of its options."""
    found, variants = [], table(1)["variants"] + table(2)["variants"]
    for part in parts_of(config.attn_mode, ATTENTION):
        # A user's own variant builds on sa.
        wanted = {"attn_mode": part if f"ATTENTION[{part!r}]" in table(2)["definitions"] else "sa"}
        for name, mode in (("xsa_gate", "xsa"), ("local_window", "local")):
            if part == mode and hasattr(config, name):
                wanted[name] = getattr(config, name)
        sizes = [entry for entry in variants if wanted.items() <= entry["config"].items()]
        covering = [
            entry
            for entry in sizes
            if entry["config"]["n_layer"] >= config.n_layer
            and entry["config"]["block_size"] >= config.block_size
        ]
        found += covering[:1] or sizes[-1:]
    for name, entry in (table(1)["options"] | table(2)["options"]).items():
        if getattr(config, name, None) not in (entry["default"], None):
            found.append(entry)
    return found


def examine(
    record: dict[str, Any], folder: Path, config: GPTConfig, departure: Callable[[Entry], Any]
) -> tuple[Any, str]:
    """A state and a reason, as in identity.Finding. A user's edits are read, and not run."""
    mode, edited = config.attn_mode, edits(record, folder, config.attn_mode)
    settle = f": `xsagpt fingerprint {shlex.quote(str(folder))}` runs its model.py to find out"
    settle *= not (folder / "ops.py").exists()  # that command is for the first release
    today = definitions.used_by(mode, code.network_sources().values()) if edited else {}
    if lost := [name for name, was in (edited or {}).items() if today.get(name) != was]:
        return "stale", f"{lost[-1]} has been edited, and may compute otherwise{settle}"
    ours = table(1)["definitions"].keys() | table(2)["definitions"].keys()
    if not ours & (edited or {}).keys():  # else the release's fingerprints do not apply
        for entry in fingerprints(config):
            if how := departure(entry):
                return "stale", f"{mode} has been edited: {how}"
    if edited is None:
        return "unsure", "it has no record of its code, so an edit could go unseen"
    if edited:
        return "unsure", f"its own code reads the same, but was not tried{settle}"
    return "current", ""


def own_code_edited(record: dict[str, Any], folder: Path, attn_mode: str) -> bool:
    """Whether a variant that the user had added to the run's model.py now reads otherwise."""
    if made(record) or not (copy := saved_model(record, folder)):
        return False
    now: comparable.Statements = {}
    for source in (code.network_sources()["model.py"], *code.idea_sources(attn_mode).values()):
        now |= comparable.statements(source)
    try:
        then, common = (
            comparable.statements(copy.read_bytes()),
            comparable.common_part(copy.read_bytes()),
        )
    except (SyntaxError, ValueError):
        return True
    roots = [f"ATTENTION[{part!r}]" for part in parts_of(attn_mode, ATTENTION)]
    roots += [cls.__name__ for cls in code.classes_of(attn_mode)]
    ours = table(1)["definitions"].keys() | table(2)["definitions"].keys()
    own = comparable.reached(roots, then, apart=common.keys() | ours)
    return any(
        syntax.meaning(nodes) != syntax.meaning(now.get(name))
        for name, nodes in own.items()
        if name in now or not name.startswith("ATTENTION[")  # it may have moved to ideas/
    )
