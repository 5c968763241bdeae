"""Opening a data set on many nodes, with the requests of one."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock

from xsagpt.console import UserError
from xsagpt.corpus.cache import Cache
from xsagpt.corpus.hub import Hub
from xsagpt.corpus.index import Index, hub_memo, index_hub, open_index, remember
from xsagpt.corpus.links import Links
from xsagpt.corpus.scan import File
from xsagpt.corpus.sources import HubName, locate

if TYPE_CHECKING:
    from xsagpt.configurator import Settings
    from xsagpt.world import World

RESOLVED_AHEAD = 1000  # files at most: of more than that, a run reads few in its first minutes
PATIENCE = 10.0  # seconds for a URL, which each node can also get for itself


class Findings(NamedTuple):
    files: list[File]
    signed: dict[str, str]  # by the URL that was resolved


def find(name: HubName, revision: str, s: "Settings") -> Findings:
    """The URLs are new ones: old ones would soon expire on every node at once."""
    cache, start = Cache(s.cache_dir), time.time()
    files = index_hub(name, revision, s, cache)
    hub = Hub(name.repo, revision, min(s.data_timeout, PATIENCE), cache)
    paths = [file.name for file in files[:RESOLVED_AHEAD] if file.size and file.kind != "table"]

    def sign(path: str) -> None:
        if not hub.links.get(hub.url(path), since=start):
            hub.links.drop(hub.url(path))
            hub.read(path, 0, 1)

    with ThreadPoolExecutor(16) as pool, suppress(UserError):  # the run may need no network
        list(pool.map(sign, paths))
    signed = {url: hub.links.get(url, since=start) for url in map(hub.url, paths)}
    return Findings(files, {url: link for url, link in signed.items() if link})


def adopt(findings: Findings, name: HubName, revision: str, s: "Settings") -> None:
    cache = Cache(s.cache_dir)
    memo, links = hub_memo(name, revision, s, cache), Links(cache.links)
    with FileLock(memo.with_suffix(".lock")):
        if not memo.exists():
            remember(memo, {file.name: file for file in findings.files})
        for url, signed in findings.signed.items():
            if links.get(url) != signed:
                links.put(url, signed)


def open_index_together(
    s: "Settings", revision: str | None, began_with: str | None, world: "World"
) -> Index:
    """The first rank lists and indexes a hub data set, and hands the others its signed URLs too."""
    several_nodes = world.size > int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    name = world.together(lambda: locate(s.dataset, quiet=True))
    if revision and any(world.gather(several_nodes)) and isinstance(name, HubName):
        findings = world.on_first(lambda: find(name, revision, s))
        world.together(lambda: adopt(findings, name, revision, s))
    return world.together(lambda: open_index(s, revision, began_with))
