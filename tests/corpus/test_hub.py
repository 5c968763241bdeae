"""The hub client: ranges, faults and patience."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import runs
from tests.hub import fineweb, parquet
from tests.nodes import on_nodes
from tests.runs import all_tokens, as_bytes, documents, stream, train
from xsagpt.configurator import Settings
from xsagpt.corpus import hub as hubs
from xsagpt.corpus import nodes
from xsagpt.system.console import UserError

FINEWEB = "HuggingFaceFW/fineweb"
TEXTS = documents(300)


def publish(hub, texts=TEXTS):
    return hub.publish(FINEWEB, fineweb([parquet(texts[i : i + 100], 4) for i in (0, 100, 200)]))


def test_fineweb_is_read_by_ranges_and_only_as_needed(hub):
    texts = documents(3000)
    files = fineweb([parquet(texts[i : i + 1000]) for i in (0, 1000, 2000)])
    hub.publish(FINEWEB, files)
    stream(1, dataset="fineweb100b", shuffle_mb=0.002)
    assert len({path for path, _, _ in hub.ranges}) == 3
    assert len(hub.ranges) < 30  # of 300 row groups


def test_one_download_for_a_machine(hub):
    publish(hub, TEXTS[::-1])
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(all_tokens, ["fineweb100b"] * 2))
    assert both == [as_bytes(TEXTS[::-1])] * 2
    assert max(Counter(hub.ranges).values()) == 1


def test_faults_change_no_token(hub):
    publish(hub)
    faults = itertools.chain(
        [None, 503, None, "cut"], itertools.cycle([None] * 14 + [429, 503, "cut"])
    )
    stalls = iter(["stall"])
    hub.fault = lambda path: next(stalls, None) or next(faults) if "cdn" in path else None
    assert all_tokens("fineweb100b", data_timeout=6) == as_bytes(TEXTS)
    assert next(stalls, None) is None


def test_faults_while_listing(hub):
    publish(hub, TEXTS[1:])
    seen = Counter()

    def first_time(path):
        seen[path] += 1
        return [503, "cut", 429][len(seen) % 3] if seen[path] == 1 else None

    hub.fault = first_time
    assert all_tokens("fineweb100b") == as_bytes(TEXTS[1:])


@pytest.mark.slow
def test_a_server_that_stays_down_ends_in_a_save(hub):
    publish(hub)
    settings = {"dataset": "fineweb100b", "max_iters": 150, "data_timeout": 1, "shuffle_mb": 0.003}
    train("calm", **settings, cache_dir="other")
    hub.fault = lambda _: 503 if Path("out/metrics.jsonl").exists() and runs.rows("out") else None
    with pytest.raises(UserError, match="has not delivered.*503.*Saved and stopped at step"):
        train(**settings)
    assert 0 < runs.saved_steps("out")[-1] == len(runs.rows("out")) < 150
    hub.reset()
    runs.assert_same_run(train(**settings), "calm")


@pytest.fixture(autouse=True)
def as_a_new_process():
    hubs.LINKS.clear()


def client(hub, patience=30):
    revision = hub.publish("some/files", {f"{i}.bin": b"0123456789" for i in range(5)})
    return hubs.Hub("some/files", revision=revision, patience=patience)


@pytest.mark.parametrize("binds_range", [False, True])
def test_a_signed_url_is_used_again_until_it_expires(hub, monkeypatch, binds_range):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    hub.binds_range = binds_range
    assert b"".join(client(hub).read("0.bin", i, i + 1) for i in range(10)) == b"0123456789"
    assert len(hub.resolves) == 1
    hub.key += 1
    assert client(hub).read("0.bin", 3, 5) + client(hub).read("0.bin", 5, 6) == b"345"
    assert (len(hub.resolves), hub.counts["expired"]) == (2, 1)
    assert hub.counts["tokens sent to the cdn"] == 0


def test_workers_are_handed_the_signed_urls_and_none_is_written_down(hub):
    publish(hub)
    asked = []
    hub.fault = asked.append
    assert all_tokens("fineweb100b", data_workers=2) == as_bytes(TEXTS)
    assert sum("/resolve/" in path and path.endswith(".parquet") for path in asked) == 3
    written = [path for path in Path().rglob("*") if path.is_file()]
    assert any(path.suffix == ".tokens" for path in written)
    assert not [path for path in written if b"Expires=" in path.read_bytes()]


def test_a_403_from_the_cdn_passes_but_one_from_the_hub_does_not(hub):
    refusals = [403, 403]
    hub.fault = lambda path: refusals.pop() if "cdn" in path and refusals else None
    assert client(hub).read("0.bin", 0, 2) == b"01"
    hub.fault = lambda path: 403
    with pytest.raises(UserError, match="1.bin in some/files cannot be read.*403"):
        client(hub).read("1.bin", 0, 2)


def test_no_error_shows_a_signature(hub):
    hub.fault = lambda path: 503 if "cdn" in path else None
    with pytest.raises(hubs.HubDown, match="503.*/0.bin") as caught:
        client(hub, patience=0.3).read("0.bin", 0, 2)
    assert "Expires" not in str(caught.value)


def test_the_ratelimit_header_is_obeyed(hub, monkeypatch):
    slept = []

    def sleep(seconds):  # the window passes
        slept.append(seconds)
        hub.window_end = 0

    monkeypatch.setattr(hubs, "time", SimpleNamespace(**vars(time) | {"sleep": sleep}))
    hub.quota = 3
    for i in range(5):
        assert client(hub, patience=600).read(f"{i}.bin", 0, 1) == b"0"
    assert slept == [pytest.approx(300, abs=30)]
    assert hub.counts["over quota"] == 1


def test_a_url_that_is_due_for_renewal_serves_while_the_quota_is_spent(hub):
    client(hub).read("0.bin", 0, 1)
    hubs.LINKS.update({key: (signed, 0) for key, (signed, _) in hubs.LINKS.items()})
    hub.quota = 0
    assert [client(hub).read("0.bin", i, i + 1) for i in (1, 2)] == [b"1", b"2"]
    assert hub.counts["over quota"] == 1


def test_eight_nodes_resolve_each_file_once_also_when_they_start_again(hub, monkeypatch):
    files = [parquet(documents(8, seed), 2) for seed in range(6)]
    revision, find = hub.publish(FINEWEB, fineweb(files)), nodes.find

    def find_and_forget(*arguments):  # these nodes are threads, which would share what it found
        found = find(*arguments)
        hubs.LINKS.clear()
        return found

    def node(world):
        s = Settings(**runs.TINY | {"dataset": "fineweb100b", "cache_dir": f"node{world.rank}"})
        index = nodes.open_index_together(s, revision, None, world)
        return index.fingerprint, *(index.hub.read(file.name, 0, 4) for file in index.files)

    monkeypatch.setattr(nodes, "find", find_and_forget)
    for _ in range(2):
        asked = []
        hub.fault = asked.append
        assert len(set(on_nodes(8, node))) == 1
        assert sum("/resolve/" in path and path.endswith(".parquet") for path in asked) == 6
        hubs.LINKS.clear()


def test_urls_signed_together_are_not_renewed_together(monkeypatch):
    """64 ranks read each of 150 files all the time for two hours. The quota is 3,000."""
    rng, resolves = random.Random(0), []
    monkeypatch.setattr(hubs, "time", SimpleNamespace(time=lambda: now))
    monkeypatch.setattr(hubs.random, "SystemRandom", lambda: rng)
    for now in range(0, 2 * 3600, 300):
        due = [key for key in map(str, range(64 * 150)) if now >= hubs.LINKS.get(key, ("", 0))[1]]
        for key in due:
            hubs.keep_link(key, f"https://cdn.invalid/a?Expires={now + 3600}")
        resolves.append(len(due))
    assert 0 < max(resolves[1:]) < 2000
