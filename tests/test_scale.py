"""Streaming as a cluster does it: under a quota, from a large or shared cache, and with stalls."""

import errno
import os
import random
import shutil
import threading
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests import runs
from tests.hub import fineweb, parquet
from tests.nodes import on_nodes
from tests.runs import corpus, documents
from xsagpt.configurator import Settings
from xsagpt.console import UserError
from xsagpt.corpus import cache as caches
from xsagpt.corpus import hub as hubs
from xsagpt.corpus import links, loader, shards, worker
from xsagpt.corpus.cache import Cache
from xsagpt.corpus.loader import Position, batches
from xsagpt.corpus.nodes import open_index_together

pytestmark = pytest.mark.usefixtures("own_cache")
TOKENS = np.arange(488, dtype="<u2")  # 996 bytes with the header


def client(hub, patience=30):
    revision = hub.publish("some/files", {f"{i}.bin": b"0123456789" for i in range(5)})
    return hubs.Hub("some/files", revision, patience, Cache(None))


def test_a_signed_url_is_used_again_until_it_expires(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert [client(hub).read("0.bin", i, i + 1) for i in range(3)] == [b"0", b"1", b"2"]
    assert len(hub.resolves) == 1
    hub.key += 1
    assert client(hub).read("0.bin", 3, 5) + client(hub).read("0.bin", 5, 6) == b"345"
    assert (len(hub.resolves), hub.counts["expired"]) == (2, 1)
    assert hub.counts["tokens sent to the cdn"] == 0
    assert {path.stat().st_mode & 0o777 for path in Cache(None).links.iterdir()} == {0o600}


def test_a_403_straight_after_a_redirect_passes_but_one_from_the_hub_does_not(hub):
    refusals = [403, 403]
    hub.fault = lambda path: refusals.pop() if "cdn" in path and refusals else None
    assert client(hub).read("0.bin", 0, 2) == b"01"
    hub.fault = lambda path: 403
    with pytest.raises(UserError, match="1.bin in some/files cannot be read.*403"):
        client(hub).read("1.bin", 0, 2)


@pytest.mark.parametrize("spent_by_others", [False, True])
def test_the_ratelimit_header_is_obeyed(hub, monkeypatch, spent_by_others):
    slept = []

    def sleep(seconds):
        if seconds > 100:  # the window passes
            slept.append(seconds)
            hub.window_end = 0
            links.Links(Cache(None).links).hold(0)

    monkeypatch.setattr(hubs, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
    hub.quota = 3
    if spent_by_others:
        hub.spend(), hub.spend(), hub.spend()
    for i in range(2 if spent_by_others else 5):
        assert client(hub, patience=600).read(f"{i}.bin", 0, 1) == b"0"
    assert slept == [pytest.approx(300, abs=30)]
    assert hub.counts["over quota"] == spent_by_others


def test_a_url_that_is_due_for_renewal_serves_while_the_quota_is_spent(hub, monkeypatch):
    monkeypatch.setattr(links, "lifetime", lambda _: 0)
    client(hub).read("0.bin", 0, 1)
    hub.quota = 0
    assert [client(hub).read("0.bin", i, i + 1) for i in (1, 2)] == [b"1", b"2"]
    assert hub.counts["over quota"] == 1


def test_eight_nodes_resolve_each_file_once_also_when_they_start_again(hub):
    files = [parquet(documents(8, seed), 2) for seed in range(6)]
    revision = hub.publish("HuggingFaceFW/fineweb", fineweb(files))

    def node(world):
        s = Settings(**runs.TINY | {"dataset": "fineweb100b", "cache_dir": f"node{world.rank}"})
        index = open_index_together(s, revision, None, world)
        reader = hubs.Hub(index.hub.repo, revision, 30, Cache(s.cache_dir))
        return index.fingerprint, *(reader.read(file.name, 0, 4) for file in index.files)

    for _ in range(2):
        asked = []
        hub.fault = asked.append
        assert len(set(on_nodes(8, node))) == 1
        assert sum("/resolve/" in path and path.endswith(".parquet") for path in asked) == 6
        hub.key += 1


def test_urls_signed_together_are_not_renewed_together(monkeypatch):
    """Eight nodes read each of 150 files all the time for three hours."""
    clock, stored, resolves = SimpleNamespace(time=lambda: now), {}, []
    monkeypatch.setattr(links, "time", clock)
    rng = random.Random(0)
    monkeypatch.setattr(links.random, "SystemRandom", lambda: rng)
    monkeypatch.setattr(links.Links, "write", lambda _, name, value: stored.update({name: value}))
    monkeypatch.setattr(links.Links, "read", lambda _, name: stored.get(name, {}))
    known = links.Links(Path())
    for now in range(0, 3 * 3600, 300):
        due = [url for url in map(str, range(8 * 150)) if not known.get(url)]
        for url in due:
            known.put(url, f"https://cdn.invalid/a?Expires={now + 3600}")
        resolves.append(len(due))
    assert 0 < max(resolves[1:]) < 400


def test_the_cost_of_a_shard_does_not_grow_with_the_cache(monkeypatch):
    cache, looked_at, scandir = Cache(None), [], os.scandir
    monkeypatch.setattr(
        os, "scandir", lambda path: looked_at.extend(scandir(path)) or scandir(path)
    )
    for size in (20, 200):
        looked_at.clear()
        for i in range(2 * size):
            cache.write(f"{size}-{i}", [TOKENS])
            Cache(None).evict(1000 * size)  # as another process would
        assert len(looked_at) / (2 * size) < 12  # files looked at for each one written
        assert 0.85 * size <= len(os.listdir(cache.bounded)) <= 1.005 * size


def test_eviction_spares_what_was_just_prepared():
    cache = Cache(None)
    for i in range(21):
        cache.write(str(i), [TOKENS])
    os.utime(cache.path("0"), (0, 0))
    cache.evict(20_000, spare_since=1)
    assert {path.stem for path in cache.bounded.iterdir()} == {str(i) for i in range(1, 21)}


def test_two_nodes_can_write_one_unit_at_once():
    def interrupted():
        yield TOKENS[:100]
        Cache(None).write("key", [TOKENS])
        yield TOKENS[100:]

    Cache(None).write("key", interrupted())
    file, count = Cache(None).open("key")
    with file:
        assert np.array_equal(
            shards.Span(file, caches.HEADER.size, count, None).read(0, count), TOKENS
        )
    assert len(os.listdir(Cache(None).bounded)) == 1


def in_this_process(monkeypatch):
    monkeypatch.setattr(worker.Workers, "build", lambda _, job: worker.build(job))


def hashes(count, **settings):
    return [batch.hash for batch in runs.stream(count, **settings)]


def test_a_cache_deleted_while_a_unit_is_built_is_made_again(monkeypatch):
    in_this_process(monkeypatch)
    expected, tokenise, deletions = hashes(5, cache_dir="calm"), worker.tokenise, [1, 2, 3]

    def deleting(job, counts):
        yield from tokenise(job, counts)
        if deletions and deletions.pop():
            shutil.rmtree("cache")

    monkeypatch.setattr(worker, "tokenise", deleting)
    assert hashes(5) == expected
    assert not deletions


def test_stale_file_handles_change_no_batch(monkeypatch):
    in_this_process(monkeypatch)
    expected, rng, stale = hashes(30), random.Random(0), []

    def sometimes_stale(call):
        def wrapped(*args, **options):
            if rng.random() < 0.05:
                stale.append(call.__name__)
                raise OSError(errno.ESTALE, "Stale file handle")
            return call(*args, **options)

        return wrapped

    with corpus() as opened, closing(batches(opened, Position())) as source:
        for name in ("pread", "utime", "replace"):
            monkeypatch.setattr(os, name, sometimes_stale(getattr(os, name)))
        assert [batch.hash for batch in islice(source, 30)] == expected
    assert {"pread", "utime"} <= set(stale)


@pytest.mark.parametrize(("seconds_a_shard", "ahead"), [(5, range(10, 15)), (500, range(1, 2))])
def test_the_loader_works_a_minute_ahead_even_of_a_stalled_unit(
    monkeypatch, seconds_a_shard, ahead
):
    Path("a.bin").write_bytes(bytes(2 * 10**6))
    with corpus(dataset="a.bin", shuffle_mb=0.05, max_iters=10**6, data_workers=2) as opened:
        steps_a_shard, step = len(opened.shard("train", 0)) // 8, 0
        clock = SimpleNamespace(monotonic=lambda: step * seconds_a_shard / steps_a_shard)
        monkeypatch.setattr(loader, "time", clock)
        stalled, answer, made = opened.shard_units("train", 3)[0], threading.Event(), set()
        opened.make_unit = lambda unit: answer.wait(60) if unit == stalled else made.add(unit)
        try:
            with closing(batches(opened, Position())) as source:
                for step in range(20):  # noqa: B007 (the clock reads it)
                    next(source)
            opened.pool.submit(int).result()
            assert sum(opened.shard_units("train", n)[-1] in made for n in range(1, 40)) in ahead
        finally:
            answer.set()
