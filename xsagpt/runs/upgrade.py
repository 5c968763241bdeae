"""The records of releases 1 to 3 (0.1.0 twice, then 0.3.0), converted in memory as they are read.

released.json holds trials of each variant and option of the first two, for their runs and exports
that took no fingerprint. Its numbers never change.
"""

from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from xsagpt.model import GPTConfig
from xsagpt.source import syntax, tree
from xsagpt.system.files import read_json

Record = dict[str, Any]
SHIPPED = ("conv", "delta", "diff2", "forget", "gate", "mla", "shaw", "sink_logit")  # with 0.3.0


@cache
def released() -> Record:
    return read_json(Path(__file__).with_name("released.json"))


def trials_of(entry: Record) -> list[Record]:
    """An entry of released.json is a network of its own, so its trials state every setting."""
    names = {field.name for field in fields(GPTConfig)}
    settings = {k: v for k, v in (released()["settings"] | entry["settings"]).items() if k in names}
    return [trial | {"sizes": settings | trial["sizes"]} for trial in entry["trials"]]


def released_trials(config: Record) -> list[Record]:
    """Of each variant, at the smallest size that covers the run, and of each option that it set."""
    defaults, found = released()["settings"], []
    config = defaults | config
    for part in config["attn_mode"].split("+"):
        wanted = {"attn_mode": part}
        if option := {"xsa": "xsa_gate", "local": "local_window"}.get(part):
            wanted[option] = config[option]
        sizes = [(defaults | entry["settings"], entry) for entry in released()["variants"]]
        sizes = [(own, entry) for own, entry in sizes if wanted.items() <= own.items()]
        if not sizes:  # a variant that the release did not have
            return []
        covering = (
            entry
            for own, entry in sizes
            if own["n_layer"] >= config["n_layer"] and own["block_size"] >= config["block_size"]
        )
        found += trials_of(next(covering, sizes[-1][1]))
    for name, entry in released()["options"].items():
        if config[name] not in (entry["default"], None):
            found += trials_of(entry)
    return found


def users_ideas(folder: Path) -> list[str]:
    """Digests of the copies that 0.3.0 kept. Its own ideas are judged by the fingerprint alone."""
    copies = tree.under(folder, "idea_*.py").items()
    stems = [(name.removeprefix("idea_").rpartition("_")[0], source) for name, source in copies]
    return sorted({syntax.meaning(source) for stem, source in stems if stem not in SHIPPED})


def upgraded_code(old: Record, model_digest: str, config: Record, folder: Path) -> Record:
    """`old` is the "code" of the record; the first release had none."""
    taken = old or read_json(folder / "code.json")  # which `xsagpt fingerprint` writes
    fingerprint = taken.get("fingerprint", {"shapes": None, "trials": []})
    trials = fingerprint["trials"]
    # A run with an edited copy of model.py needs that command. Any other is held to the release.
    edited = model_digest not in released()["model_digests"] and (folder / "model.py").exists()
    if not taken and not edited:
        trials = released_trials(config)
    trials = [{"start": "0.3.0"} | t for t in trials if t["kind"] not in ("initial", "dropout")]
    shared = old.get("shared", {}).items()
    return {
        "release": 3 if "shared" in old else 2 if old else 1,
        "shared": {f"{name.removeprefix('xsagpt.').replace('.', '/')}.py": d for name, d in shared},
        "own": users_ideas(folder),
        "earlier": [then | {"own": []} for then in old.get("earlier", ())],
        "ideas": old.get("ideas", {}),
        "copy": ".",
        "config": taken.get("config", config),
        "fingerprint": {"shapes": fingerprint["shapes"], "trials": trials},
    }


def upgraded(record: Record, folder: Path) -> Record:
    """The config.json of a run or an export, in today's format."""
    if record["format"] > 1:
        return record
    config = record.get("model") or record["settings"]
    for change in record.get("changes", ()):
        if "code" in change:
            change["code"] = upgraded_code(change["code"], change["from"], config, folder)
    code = upgraded_code(record.get("code", {}), record["model_digest"], config, folder)
    return record | {"code": code}
