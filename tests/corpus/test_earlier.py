"""A run that an earlier release began keeps its batches and its validation text."""

import json
import shutil
import tarfile
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest

from tests import runs
from tests.corpus.files import lines, write
from tests.corpus.guessed import FOLDERS, PAIR_FOLDERS, write_folder
from tests.runs import column, documents, train, write_jsonl
from xsagpt.configurator import Settings
from xsagpt.corpus.index import Index, index_local, open_index
from xsagpt.corpus.loader import Position, batches
from xsagpt.corpus.shards import Corpus
from xsagpt.corpus.stdlib import stdlib_files
from xsagpt.system.files import digest
from xsagpt.training.resolve import settle
from xsagpt.translation.batches import learn_bpe
from xsagpt.translation.task import open_pairs

STORED = runs.ROOT / "tests/stored"
RELEASED = json.loads((STORED / "readings-3.json").read_text())


@pytest.mark.parametrize("name", FOLDERS)
def test_text_is_read_as_the_release_read_it(name):
    write_folder(name)
    s = Settings(**runs.TINY | {"dataset": name})
    index = open_index(s, None, {"fingerprint": RELEASED[name]["fingerprint"]})
    with closing(Corpus(index, s)) as corpus, closing(batches(corpus, Position())) as stream:
        assert digest(corpus.validation(160).tolist()) == RELEASED[name]["val"]
        assert [batch.hash for batch in islice(stream, 3)] == RELEASED[name]["batches"]


@pytest.mark.parametrize("name", PAIR_FOLDERS)
def test_pairs_are_read_as_the_release_read_them(name):
    write_folder(name)
    Path("out").mkdir()
    Path("out/bpe.json").write_bytes(learn_bpe(iter([("one", "eins")]), 270))
    given = {"dataset": name, "languages": ("en", "de"), "tokenizer": "bpe-270", "shuffle_mb": 64}
    pairs = open_pairs(settle(runs.TINY | given | {"out_dir": "out"}), None, RELEASED[name])
    assert pairs.fingerprint == RELEASED[name]["fingerprint"]


def test_the_default_text_keeps_its_tables_only_in_a_run_that_began_with_them():
    """Each Python has its own text, so no fingerprint of it can be stored."""
    s = Settings(dataset="stdlib")
    files = [file for file in index_local(stdlib_files(True), s, "unquoted tsv") if file.weights]
    began = {"fingerprint": Index(files).fingerprint}
    for known, has_tables in ((began, True), (None, False)):
        names = [file.name for file in open_index(s, None, known).files]
        assert any("encodings/cp1252" in name for name in names) == has_tables


def misread_by_the_release():
    Path("web").mkdir()
    write_jsonl("web/web.chunk.00.jsonl", documents(60))
    write_jsonl("web/web.val.jsonl", documents(20, seed=1))
    messages = [{"role": "user", "content": "a"}]
    write({"chat.jsonl": lines({"id": f"record-{i}", "messages": messages} for i in range(200))})


@pytest.mark.parametrize("dataset", ["web", "chat.jsonl"])
def test_a_run_begun_before_a_fix_keeps_its_batches_and_says_so(dataset, capsys):
    misread_by_the_release()
    shutil.copytree(STORED / f"misread-1/{Path(dataset).stem}", "out")
    released = json.loads((STORED / "misread-1/batches.json").read_text())[dataset]
    train(dataset=dataset, n_layer=1, n_embd=8)
    assert column("out", "batch_hash") == released
    assert "keeps the batches of the release that began it" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "prepared"),
    [(name, False) for name in ("parquet", "body", "story", "csv", "marker", "shards")]
    + [(name, True) for name in ("body", "story", "marker", "shards")],
)
def test_a_run_on_the_hub_goes_on_as_the_release_would_have(hub, name, prepared):
    """Each has copies of its held-out text. With the release's prepared cache, the hub is down."""
    with tarfile.open(STORED / "hub-3.tar.xz") as archive:
        archive.extractall(filter="data")
    hub.publish(
        f"stored/{name}", {f.name: f.read_bytes() for f in sorted(Path("hub", name).iterdir())}
    )
    if prepared:
        hub.fault = lambda _: 500
    cache = "prepared" if prepared else "empty"
    given = {"dataset": f"stored/{name}", "n_layer": 1, "n_embd": 8, "data_timeout": 10}
    run = train(f"runs/{name}", **given, cache_dir=cache)
    unbroken = json.loads(Path("unbroken.json").read_text())[name]
    assert column(run, "batch_hash") == unbroken["batch_hash"]
    assert column(run, "val_hash")[-1] == unbroken["val_hash"][-1]
    assert column(run, "loss") == pytest.approx(unbroken["loss"], abs=1e-4)
