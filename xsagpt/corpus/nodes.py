"""Opening a data set in many processes, with the requests of one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from xsagpt.configurator import Settings
from xsagpt.corpus.hub import Hub, Links, keep_link
from xsagpt.corpus.index import Index, index_hub, open_index, source_of
from xsagpt.corpus.scan import File
from xsagpt.parallel.world import World
from xsagpt.system.console import UserError

RESOLVED_AHEAD = 1000  # files at most: of more than that, a run reads few in its first minutes
PATIENCE = 10.0  # seconds for a URL, which each rank can also get for itself


def find(hub: Hub, s: Settings) -> tuple[list[File], Links]:
    files, hasty = index_hub(hub, s), replace(hub, patience=min(hub.patience, PATIENCE))
    paths = [file.name for file in files[:RESOLVED_AHEAD] if file.size and file.kind != "table"]
    with ThreadPoolExecutor(16) as pool, suppress(UserError):  # the run may need no network
        list(pool.map(lambda path: hasty.retry(lambda: hub.link(path), path), paths))
    return files, hub.links(paths)


def open_index_together(
    s: Settings,
    revision: str | None,
    began: dict[str, Any] | None,
    world: World,
    training: bool = True,
) -> Index:
    """The first rank lists and indexes a hub data set, and hands the others its signed URLs too."""
    source = world.together(lambda: source_of(s, revision))
    if world.size > 1 and isinstance(source, Hub):
        files, links = world.on_first(lambda: find(source, s))
        world.together(lambda: index_hub(source, s, files))
        for key, (signed, _) in links.items():
            keep_link(key, signed)  # each rank renews it at an age of its own
    return world.together(lambda: open_index(s, revision, began, training))
