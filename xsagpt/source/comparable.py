"""May two losses be compared? Only if the syntax of the code behind them says so.

A run records two things. `shared` is the network and the trainer (tree.py lists their files): two
runs must agree in it. `own` is the files of the run's ideas alone: they must be today's.
"""

from typing import Any

from xsagpt.model import GPTConfig
from xsagpt.source import code, syntax, tree

Record = dict[str, Any]  # a run's config.json


def shared_code() -> dict[str, str]:
    return tree.digests(code.RUNNING)


def own_code(config: GPTConfig) -> list[str]:
    sources = [*code.idea_files(config).values(), *code.other_sources(config)]
    return sorted(set(map(syntax.meaning, sources)))


def own_edited(record: Record, config: GPTConfig) -> bool:
    """Whether any of its ideas' files, at any step of the run, read otherwise than today's."""
    versions = record["code"], *record["code"]["earlier"]
    return not {file for version in versions for file in version["own"]} <= set(own_code(config))


def older_release(record: Record) -> int | None:
    """1, 2 or 3 for a run that one of those releases trained to its last step."""
    return record["code"].get("release")


def shared_difference(a: Record, b: Record) -> str:
    """Why the losses of these two runs may not be compared; empty if they may."""
    if older_release(a) != older_release(b):
        return "the training code is that of another release"
    ours, theirs = a["code"]["shared"], b["code"]["shared"]
    if edited := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        return f"{edited[0]}{f' and {len(edited) - 1} more' * (len(edited) > 1)} has been edited"
    pasts = [[(then["until"], then["shared"]) for then in r["code"]["earlier"]] for r in (a, b)]
    return "the training code was edited in mid-run" if pasts[0] != pasts[1] else ""


def shared_edit(record: Record) -> str:
    """How the run's shared code differs from today's; empty if it does not."""
    return shared_difference(record, {"code": {"shared": shared_code(), "earlier": []}})
