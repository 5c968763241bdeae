"""How the data pipeline behaves at a cluster's scale, on one machine. Needs a clone with `dev`.

    python tests/scale.py --suite=nodes     # what eight nodes ask of a hub with FineWeb's layout
    python tests/scale.py --suite=prepare   # the cost of ten times the units
    python tests/scale.py --suite=stall     # the wait when one request takes 20 s

Files, row groups, shards and steps are as many as in a real run, but each holds a thousandth of
the text. So counts of requests are the real ones, and the bytes of row groups are not.
"""

import io
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import pyarrow as pa
import pyarrow.parquet as pq

from data.prepare import prepare
from tests.hub import Hub, fineweb
from tests.nodes import on_nodes
from tests.runs import write_jsonl
from xsagpt.configurator import Settings
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.loader import Loader, Position
from xsagpt.corpus.nodes import open_index_together
from xsagpt.corpus.shards import Corpus
from xsagpt.settings.arguments import build, read_arguments
from xsagpt.system import cli

FILES, GROUPS = 150, 1000
GROUP_TOKENS, GROUP_BYTES = 690_000, 3_100_000  # in 1,000 rows of FineWeb
STEP_TOKENS, EVAL_TOKENS = 524_288, 10_485_760  # the presets'
SHRINK = 1000


@dataclass
class ScaleSettings:
    suite: Literal["nodes", "prepare", "stall"] = "nodes"  # what to measure
    nodes: int = 8  # each is a thread with its own cache and workers
    seconds: float = 300.0  # of training, for nodes
    tokens_per_s: float = 3.2e6  # the pace: about 1p4b on 64 H100s, or 124M on 8
    lifetime: int = 3600  # seconds for which a signed URL works
    units: int = 5000  # for prepare, and then ten times as many


def texts(count: int, size: int) -> list[str]:
    rng = random.Random(0)
    return [rng.randbytes(size // 2).hex() for _ in range(count)]


def start_hub(s: ScaleSettings) -> Hub:
    others = ["id", "dump", "url", "date", "file_path", "language", "language_score", "token_count"]
    columns = {"text": texts(GROUPS, GROUP_BYTES // SHRINK)} | dict.fromkeys(
        others, texts(GROUPS, 40)
    )
    hub, file = Hub(), io.BytesIO()
    # With no statistics or dictionary, a group's weight is its text, as in a group of real size.
    pq.write_table(pa.table(columns), file, 1, use_dictionary=False, write_statistics=others)
    hub.publish("HuggingFaceFW/fineweb", fineweb([file.getvalue()] * FILES))
    hub.page, hub.latency, hub.quota, hub.lifetime = 1000, 0.05, 3000, s.lifetime
    os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": os.path.abspath("hf")}
    os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return hub


def shrunk(tokens: int) -> int:
    """As many byte tokens as take the same share of a shrunk row group, in whole sequences."""
    return round(tokens * GROUP_BYTES / GROUP_TOKENS / SHRINK / 16) * 16


def train_like(s: ScaleSettings, world: Any, seconds: float, at_first_step: Any) -> list[float]:
    """Reads as a run does, at its pace. Returns the wait for each batch after the first."""
    run = Settings(
        dataset="fineweb100b",
        tokenizer="bytes",
        shuffle_mb=64 / SHRINK,
        block_size=16,
        tokens_per_step=shrunk(STEP_TOKENS),
        cache_dir=f"node{world.rank}",
    )
    index = open_index_together(run, world.on_first(lambda: pin_revision(run)), None, world)
    corpus = Corpus(index, run)
    corpus.validation(shrunk(EVAL_TOKENS))
    with closing(Loader(corpus, Position())) as loader:
        assert len(set(world.gather(next(loader).hash))) == 1
        world.on_first(at_first_step)
        waits, step_seconds = list[float](), STEP_TOKENS / s.tokens_per_s
        start = time.monotonic()
        while len(waits) * step_seconds < seconds:
            time.sleep(max(0, start + (len(waits) + 1) * step_seconds - time.monotonic()))
            asked = time.monotonic()
            next(loader)
            waits.append(time.monotonic() - asked)
        return waits


def nodes(s: ScaleSettings) -> None:
    hub, start = start_hub(s), time.monotonic()

    def report(when: str) -> None:
        ranges = [stop - first for _, first, stop in hub.ranges]
        footers = [size for size in ranges if size > 100 * GROUP_BYTES // SHRINK]
        groups = sum(8 < size <= 100 * GROUP_BYTES // SHRINK for size in ranges)
        print(
            f"{when}, {time.monotonic() - start:.0f} s: {dict(+hub.counts)}; {groups:,} row "
            f"groups; {len(footers):,} footers of {sum(footers) / 1e6:.0f} MB in all",
            flush=True,
        )

    def node(world: Any) -> list[float]:
        return train_like(s, world, s.seconds, lambda: report("before the first step"))

    waits = on_nodes(s.nodes, node)
    report(f"after {len(waits[0]):,} steps")
    most = max(sum(first <= t < first + 300 for t in hub.resolves) for first in hub.resolves)
    print(f"most resolves in five minutes: {most:,}; a node waited {max(map(sum, waits)):.1f} s")


def stall(s: ScaleSettings) -> None:
    hub, slow = start_hub(s), list[float]()

    def fault(path: str) -> None:
        with hub.guard:
            chosen = bool(slow) and "cdn" in path and time.monotonic() > slow[0] and slow.pop()
        if chosen:
            time.sleep(20)
            print("one request took 20 s", flush=True)

    hub.fault = fault
    (waits,) = on_nodes(
        1, lambda w: train_like(s, w, 90, lambda: slow.append(time.monotonic() + 10))
    )
    print(f"{len(waits)} steps waited {sum(waits):.3f} s in all, and {max(waits):.3f} s at most")


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def prepare_twice(s: ScaleSettings) -> None:
    for count in (s.units, 10 * s.units):
        write_jsonl(f"{count}.jsonl", texts(count, 1100))
        run = Settings(
            dataset=f"{count}.jsonl",
            tokenizer="bytes",
            shuffle_mb=64 / SHRINK,
            cache_dir=str(count),
        )
        wall, cpu = time.monotonic(), cpu_seconds()
        with closing(Corpus(open_index(run, None), run)) as corpus:
            prepare(corpus, run)
        print(
            f"{time.monotonic() - wall:.1f} s, and {cpu_seconds() - cpu:.1f} s of CPU", flush=True
        )


def main(argv: Sequence[str]) -> None:
    s = build(ScaleSettings, read_arguments(ScaleSettings, argv, __doc__))
    with tempfile.TemporaryDirectory(prefix="xsagpt-scale-") as folder:
        os.chdir(folder)
        {"nodes": nodes, "stall": stall, "prepare": prepare_twice}[s.suite](s)


if __name__ == "__main__":
    cli.run(main)
