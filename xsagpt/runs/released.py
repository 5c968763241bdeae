"""What the model.py of version 0.1.0 computed, for its runs, which took no fingerprint.

released.json holds the digests of that file's definitions, and fingerprints taken from it: of each
variant at three sizes, and of each option of the backbone. It never changes.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from xsagpt.files import file_digest, read_json
from xsagpt.model import GPTConfig
from xsagpt.runs import definitions


@cache
def table() -> dict[str, Any]:
    return read_json(Path(__file__).with_suffix(".json"))


def saved_model(record: dict[str, Any], folder: Path) -> Path | None:
    """The copy of model.py that a run was last trained with."""
    copies = sorted(folder.glob("model*.py"))
    return next((copy for copy in copies if file_digest(copy) == record.get("model_digest")), None)


def edits(record: dict[str, Any], folder: Path, attn_mode: str) -> dict[str, str] | None:
    """The definitions that the run used and the release lacked. None if there is no telling."""
    entry, theirs = f"ATTENTION[{attn_mode!r}]", table()["definitions"]
    if record.get("model_digest") == table()["model_digest"]:
        return {} if entry in theirs else None
    if copy := saved_model(record, folder):
        with suppress(SyntaxError, ValueError):
            if entry in (used := definitions.used_by(attn_mode, [copy.read_bytes()])):
                return {name: text for name, text in used.items() if theirs.get(name) != text}
    return None


def redefines(edited: dict[str, str]) -> bool:
    """Whether edits touch the release's own code, so that its fingerprints do not apply."""
    return bool(edited.keys() & table()["definitions"].keys())


def fingerprints(config: GPTConfig) -> list[dict[str, Any]]:
    """Those of the run's variant, at the smallest size that covers it, and of its options."""
    wanted = {"attn_mode": "sa"}  # on which a user's own variant builds
    if f"ATTENTION[{config.attn_mode!r}]" in table()["definitions"]:
        wanted = {"attn_mode": config.attn_mode}
    for name, mode in (("xsa_gate", "xsa"), ("local_window", "local")):
        if config.attn_mode == mode and hasattr(config, name):
            wanted[name] = getattr(config, name)
    sizes = [entry for entry in table()["variants"] if wanted.items() <= entry["config"].items()]
    covering = [
        entry
        for entry in sizes
        if entry["config"]["n_layer"] >= config.n_layer
        and entry["config"]["block_size"] >= config.block_size
    ]
    options = [
        entry
        for name, entry in table()["options"].items()
        if getattr(config, name, None) not in (entry["default"], None)
    ]
    return (covering[:1] or sizes[-1:]) + options
