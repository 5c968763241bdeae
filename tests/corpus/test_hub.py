"""The hub client: ranges, faults and patience."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import runs
from tests.hub import fineweb, parquet
from tests.runs import all_tokens, as_bytes, documents, stream, train
from xsagpt.console import UserError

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
