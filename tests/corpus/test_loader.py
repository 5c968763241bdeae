"""The order of the data, the cache, and the hub."""

import gzip
import itertools
import json
import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import runs
from tests.corpora import llmc
from tests.hub import fineweb, parquet
from tests.runs import all_tokens, as_bytes, column, corpus, documents, stream, train
from xsagpt.corpus.loader import Position, batches
from xsagpt.corpus.spans import permutation
from xsagpt.data import prepare
from xsagpt.system.console import UserError

pytestmark = pytest.mark.usefixtures("own_cache")
FINEWEB = "HuggingFaceFW/fineweb"
TEXTS = documents(300)


def publish(hub, texts=TEXTS):
    return hub.publish(FINEWEB, fineweb([parquet(texts[i : i + 100], 4) for i in (0, 100, 200)]))


def hashes(*args, **settings):
    return [batch.hash for batch in stream(*args, **settings)]


def cached():
    return list(Path(os.environ["XSAGPT_CACHE"]).glob("v1/tokens/*.tokens"))


@given(st.integers(0, 500), st.integers(0, 2**40))
def test_permutations_are_permutations(n, seed):
    assert sorted(permutation(n, seed)) == list(range(n))


def test_resuming_anywhere_replays_nothing():
    whole = stream(400)
    assert whole[-1].epoch >= 1

    @given(st.integers(0, 396))
    def resume(step):
        assert hashes(3, whole[step].position) == [b.hash for b in whole[step + 1 : step + 4]]

    resume()
    assert len(hashes(1, (10**9, 3))) == 1


def test_the_seed_orders_the_batches_and_nothing_else_does():
    base = hashes()
    assert hashes(batch_size=1, n_layer=5, data_workers=2, cache_dir="other") == base
    assert not set(hashes(seed=1)) & set(base)


def test_an_epoch_sees_each_token_once_and_none_that_is_held_out():
    Path("unique.bin").write_bytes(np.arange(40_000, dtype="<u2").tobytes())
    settings = {"dataset": "unique.bin", "tokenizer": "gpt2", "shuffle_mb": 0.05}
    held = []
    for seed in (1, 2):
        with corpus(**settings, seed=seed) as opened:
            held.append(opened.validation(10**6))
    assert np.array_equal(*held)
    first = [b.tokens[:, 1:] for b in stream(300, **settings) if b.epoch == 0]
    seen = np.concatenate(first).ravel()
    assert len(set(seen)) == len(seen) > 35_000
    assert held[0].size > 3000
    assert not set(seen) & set(held[0].ravel())
    assert np.ptp(first[0]) > 10_000  # one batch draws on the whole corpus


def test_named_validation_files_are_used():
    Path("shards").mkdir()
    Path("shards/x_train_001.bin").write_bytes(llmc([1, 2] * 500))
    Path("shards/x_val_000.bin").write_bytes(llmc([3, 4] * 500))
    with corpus(dataset="shards") as opened:
        assert set(opened.validation(500).ravel()) == {3, 4}
    assert {t for batch in stream(20, dataset="shards") for t in batch.tokens.ravel()} == {1, 2}


def test_the_cache_is_bounded_and_mends_itself(capsys):
    runs.write_jsonl("corpus.jsonl", documents(1000))
    expected = hashes(900, cache_dir="roomy")
    assert hashes(900, cache_gb=7e-5) == expected
    assert 0 < sum(path.stat().st_size for path in cached()) < 1e5
    for path in Path("roomy").glob("v1/tokens/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"\7")
    assert hashes(50, cache_dir="roomy") == expected[:50]
    assert "is damaged and is made again" in capsys.readouterr().err
    with pytest.raises(UserError, match="cache_gb=1e-06 cannot hold"):
        stream(cache_gb=1e-6)


def test_memory_stays_flat_on_a_2_gb_shard():
    with open("big.bin", "wb") as file:
        file.truncate(2 * 10**9)  # sparse
    settings = {"dataset": "big.bin", "shuffle_mb": 64, "block_size": 1024, "tokens_per_step": 8192}
    with corpus(**settings) as opened, closing(batches(opened, Position())) as source:
        resident = [psutil.Process().memory_info().rss for _ in itertools.islice(source, 10_000)]
    assert max(resident) - resident[100] < 30e6  # they hold 160 MB


def test_prepare_goes_on_where_it_stopped_and_leaves_nothing_to_tokenise(capsys):
    prepare.main(runs.flags(max_iters=10**4))
    assert f"{len(as_bytes(documents(200))):,} bytes tokens are ready" in capsys.readouterr().out
    files = {path: path.stat().st_ino for path in cached()}
    lost = next(iter(files))
    lost.rename(lost.with_suffix(".partial"))
    prepare.main(runs.flags(max_iters=10**4))
    assert [p for p in cached() if p.stat().st_ino != files[p]] == [lost]
    with corpus() as opened:
        opened.validation(100), opened.shard("train", 7)
        assert not opened.workers.started


def test_prepared_hub_data_needs_no_network(hub):
    publish(hub)
    prepare.main(runs.flags(dataset="fineweb100b"))
    hub.fault = lambda _: 500
    command = [*runs.command("train.py"), *runs.flags(dataset="fineweb100b")]
    assert "finished at step 6" in runs.execute(command, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def test_a_script_that_spawns_and_has_no_main_guard():
    script = "import multiprocessing as m; m.set_start_method('spawn')\n"
    Path("mine.py").write_text(script + "from tests.runs import *\nprint(stream(1)[0].hash)")
    assert runs.execute([sys.executable, "mine.py"]).split() == hashes(1, cache_dir="other")


def test_a_run_stays_on_its_revision_and_leaves_no_workers(hub):
    sha = publish(hub)
    train("whole", dataset="fineweb100b")
    assert not [c for c in psutil.Process().children() if "corpus.worker" in " ".join(c.cmdline())]
    train(dataset="fineweb100b", max_iters=3)
    publish(hub, documents(300, seed=1))
    runs.assert_same_run(train(dataset="fineweb100b", cache_dir="empty"), "whole")
    assert json.loads(Path("out/config.json").read_text())["data"]["revision"] == sha
    newer = train("newer", dataset="fineweb100b")
    assert column(newer, "batch_hash") != column("whole", "batch_hash")


def test_other_hub_data_sets(hub):
    lines = "".join(json.dumps({"content": text}) + "\n" for text in TEXTS).encode()
    table = "text\n" + "".join(f'"{text}"\n' for text in TEXTS[:20])
    hub.publish("some/json", {"train.jsonl.gz": gzip.compress(lines), "test.jsonl.gz": b"no"})
    hub.publish("some/csv", {"data/train.csv": table.encode()})
    hub.publish("some/tokens", {"a_train_1.bin": llmc([1, 2] * 99), "a_val_0.bin": llmc([3] * 50)})
    assert all_tokens("some/json") == as_bytes(TEXTS)
    assert all_tokens("some/csv") == as_bytes(TEXTS[:20])
    assert all_tokens("some/tokens") == [1, 2] * 99 + [3] * 50
    with pytest.raises(UserError, match="no/such is no local path, and the hub says"):
        all_tokens("no/such")
