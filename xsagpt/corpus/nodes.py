"""Opening a data set in many processes, with the requests of one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from filelock import FileLock

from xsagpt.console import UserError
from xsagpt.corpus.cache import Cache
from xsagpt.corpus.hub import Hub, Links, keep_link, links_of
from xsagpt.corpus.index import Index, hub_memo, index_hub, open_index, remember
from xsagpt.corpus.scan import File
from xsagpt.corpus.sources import HubName, locate

if TYPE_CHECKING:
    from xsagpt.configurator import Settings
    from xsagpt.world import World

RESOLVED_AHEAD = 1000  # files at most: of more than that, a run reads few in its first minutes
PATIENCE = 10.0  # seconds for a URL, which each rank can also get for itself


class Findings(NamedTuple):
    files: list[File]
    links: Links


def find(name: HubName, revision: str, s: "Settings") -> Findings:
    cache = Cache(s.cache_dir)
    files = index_hub(name, revision, s, cache)
    hub = Hub(name.repo, revision, min(s.data_timeout, PATIENCE), cache)
    paths = [file.name for file in files[:RESOLVED_AHEAD] if file.size and file.kind != "table"]
    with ThreadPoolExecutor(16) as pool, suppress(UserError):  # the run may need no network
        list(pool.map(lambda path: hub.retry(lambda: hub.link(path), path), paths))
    return Findings(files, links_of(revision, paths))


def adopt(findings: Findings, name: HubName, revision: str, s: "Settings") -> None:
    memo = hub_memo(name, revision, s, Cache(s.cache_dir))
    with FileLock(memo.with_suffix(".lock")):
        if not memo.exists():
            remember(memo, {file.name: file for file in findings.files})
    for key, (signed, _) in findings.links.items():
        keep_link(key, signed)  # each rank renews it at an age of its own


def open_index_together(
    s: "Settings",
    revision: str | None,
    began: dict[str, Any] | None,
    world: "World",
    training: bool = True,
) -> Index:
    """The first rank lists and indexes a hub data set, and hands the others its signed URLs too."""
    name = world.together(lambda: locate(s.dataset))
    if revision and world.size > 1 and isinstance(name, HubName):
        findings = world.on_first(lambda: find(name, revision, s))
        world.together(lambda: adopt(findings, name, revision, s))
    return world.together(lambda: open_index(s, revision, began, training))
