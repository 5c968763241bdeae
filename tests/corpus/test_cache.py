"""Streaming as a cluster does it: from a large or shared cache, and with stalls."""

import errno
import os
import random
import shutil
import threading
from contextlib import closing
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests import runs
from tests.runs import corpus
from xsagpt.corpus import cache as caches
from xsagpt.corpus import loader, spans, worker
from xsagpt.corpus.cache import Cache
from xsagpt.corpus.loader import Position, batches

pytestmark = pytest.mark.usefixtures("own_cache")
TOKENS = np.arange(488, dtype="<u2")  # 996 bytes with the header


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
            spans.Span(file, caches.HEADER.size, count, None).read(0, count), TOKENS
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
