"""The held-out text that a run scores, and the rows of metrics.jsonl that come of it."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from xsagpt.configurator import Settings
from xsagpt.corpus.formats import clean
from xsagpt.corpus.hub import HubDown
from xsagpt.corpus.index import pin_revision
from xsagpt.corpus.nodes import open_index_together
from xsagpt.corpus.overlap import HeldText
from xsagpt.corpus.shards import Corpus
from xsagpt.corpus.sources import locate
from xsagpt.corpus.splits import split_in
from xsagpt.corpus.worker import texts
from xsagpt.parallel.world import World
from xsagpt.runs.record import read_record
from xsagpt.system.console import UserError, notice, waiting
from xsagpt.system.files import cache_root
from xsagpt.tasks.alphabet import with_alphabet
from xsagpt.tasks.copying import loss_on_new_tokens
from xsagpt.tasks.task import Row, Score
from xsagpt.tokens.tokenizer import NEGLIGIBLE

PARTS = 32  # of the last evaluation. Their spread shows how much the choice of text matters.
# Text of many kinds. A tokenizer that keeps all of it need not be tried on a download.
SCRIPTS = range(0x20, 0x7F), range(0xA0, 0x300), range(0x400, 0x460), range(0x4E00, 0x9000, 97)
ASSORTED = "a\t\n  🙂" + "".join(chr(code) for script in SCRIPTS for code in script)
PATIENCE = 20  # seconds: a run on prepared data must not wait long for the hub


def describe(sequences: np.ndarray, suffix: str = "") -> Row:
    """Which tokens a validation loss is the mean over, so that reports compare like with like."""
    targets = sequences[:, 1:].astype("<u4")
    digest = xxhash.xxh3_64_hexdigest(targets.tobytes())
    return {f"val_tokens{suffix}": targets.size, f"val_hash{suffix}": digest}


def stretches(corpus: Corpus, count: int) -> list[np.ndarray]:
    """The first `count` held-out sequences, by number, in groups that are neighbours in the text.
    Sequences of one document are alike, so groups dealt at random would differ too little."""
    places: list[tuple[int, int]] = []
    for number in corpus.scored:
        if len(places) < count:
            with closing(corpus.shard("val", number)) as shard:
                places += [(number, int(place)) for place in shard.order[: count - len(places)]]
    return np.array_split(np.array(sorted(range(count), key=places.__getitem__)), min(PARTS, count))


def sample_of_text(corpus: Corpus) -> list[str]:
    """The last records of a few units, which is where the held-out text lies."""
    units, sample = corpus.members["val"], list[str]()
    for unit in units[:: math.ceil(len(units) / 8)]:
        job = corpus.job(int(unit))
        hub = job.hub and replace(job.hub, patience=min(job.hub.patience, PATIENCE))
        if job.pieces[-1].kind != "tokens":
            records = deque(islice(texts(job.pieces[-1], hub, job.stretch), 10_000), maxlen=32)
            sample += [clean(record[-2048:])[0] for record in records]
    return sample


def distortion(corpus: Corpus, sequences: np.ndarray) -> str | None:
    """How a tokenizer.json fails the held-out text, if it does."""
    tokenizer = corpus.tokenizer
    worth_reading = not corpus.index.hub or tokenizer.distortion([ASSORTED])
    try:
        if worth_reading and (how := tokenizer.distortion(sample_of_text(corpus))):
            return how
    except HubDown:
        return "the hub is out of reach, and the tokenizer may lose some"
    share = np.mean(sequences == tokenizer.unknown) if tokenizer.unknown != tokenizer.eot else 0
    if share > NEGLIGIBLE:  # all that can be known of data that is given as ids
        return f"the tokenizer's unknown token is {share:.1%} of the tokens"
    return None


def bytes_per_token(corpus: Corpus, sequences: np.ndarray) -> float | None:
    """The end of a document counts as one byte. None if the tokens' bytes are not the text's, or
    if it would take a download to know them."""
    tokenizer = corpus.tokenizer
    vocabulary = cache_root(corpus.s.cache_dir) / "gpt2" / "vocab.json"
    if tokenizer.name in ("gpt2", "gpt2-4k") and not vocabulary.exists():  # the data is all ids
        notice(f"there are no bits per byte, which need GPT-2's vocabulary in {vocabulary}")
        return None
    if tokenizer.file and (how := distortion(corpus, sequences)):
        notice(f"{how} of the text held out from {corpus.s.dataset}, so it has no bits per byte")
        return None
    ids, counts = np.unique(sequences[:, 1:], return_counts=True)
    sizes = [1 if i == tokenizer.eot else len(tokenizer.decode_bytes([int(i)])) for i in ids]
    return float(np.average(sizes, weights=counts))


class HeldOut:
    """The sequences of one corpus that are scored at the last step."""

    def __init__(self, corpus: Corpus, tokens: int) -> None:
        self.sequences = corpus.validation(tokens)
        self.bytes_per_token = bytes_per_token(corpus, self.sequences)

    def entries(self, loss: float, suffix: str = "") -> Row:
        row = {f"val_loss{suffix}": loss, **describe(self.sequences, suffix)}
        if self.bytes_per_token:
            row[f"val_bpb{suffix}"] = loss / math.log(2) / self.bytes_per_token
        return row


def real_files(dataset: str, s: Settings) -> object:
    found = locate(dataset, out_dir=s.out_dir)
    return {path.resolve() for path in found} if isinstance(found, list) else found


@contextmanager
def other_corpus(name: str, revision: str | None, own: Corpus, world: World) -> Iterator[Corpus]:
    """It holds out what a run on it would; but all of a file that is named val or test."""
    s = replace(
        own.s, dataset=name, dataset_revision=None, text_column=None, document_separator=None
    )
    path = Path(name).expanduser()
    if path.is_file() and split_in(path.name) in ("val", "test"):
        s = replace(s, val_fraction=1 - 1e-12)
    try:
        if world.together(lambda: real_files(name, s) == real_files(own.s.dataset, s)):
            yield own
            return
        world.together(lambda: with_alphabet({"dataset": name, "tokenizer": s.tokenizer}))
        revision = revision or world.on_first(lambda: pin_revision(s))
        index = open_index_together(s, revision, None, world, training=False)
        with closing(world.together(lambda: Corpus(index, s))) as corpus:
            yield own if index.fingerprint == own.index.fingerprint else corpus
    except UserError as error:
        raise UserError(f"val_datasets has {name}, which cannot be scored: {error}") from None


def refuse_if_trained_on(other: Corpus, corpus: Corpus) -> None:
    """For a corpus that is named once the run has begun, whose batches can no longer change."""
    s, held = corpus.s, HeldText(corpus.held_text.eot)
    left = s.max_iters * s.step_tokens
    advice = (
        "Name it as a run begins, and that text is left out of training. To score it all the same, "
        f"give --eval_only --init_from={s.out_dir} --dataset={other.s.dataset} and a new out_dir."
    )
    if corpus.index.hub and corpus.width * left > s.cache_gb * 1e9:
        raise UserError(f"the run's text would be downloaded again, to look for it there. {advice}")
    for text in other.excerpts("val", other.scored):
        held.add(text, own=False)
    for number in range(corpus.n_shards["train"]):
        with closing(corpus.shard("train", number)) as shard:
            left -= len(shard) * s.block_size
        for text in corpus.excerpts("train", [number]):
            if held.reaches(text, corpus.held_text.rest(text)):
                raise UserError(f"the run trains on some of its text. {advice}")
        if left <= 0:
            return


def scored_before(s: Settings) -> list[str]:
    record = read_record(Path(s.out_dir))
    return record["settings"].get("val_datasets", []) if record else []


class Validation:
    """Reads all its text before training begins, so that a mistake costs no run."""

    @waiting("tokenising the held-out text")
    def __init__(self, corpus: Corpus, s: Settings, world: World) -> None:
        tokens = s.final_eval_tokens or s.eval_tokens or 0
        self.regular = world.together(lambda: corpus.validation(s.eval_tokens or 0))
        self.final = world.together(lambda: HeldOut(corpus, tokens))
        self.differs = len(self.final.sequences) != len(self.regular)
        self.parts: list[np.ndarray] = []
        if self.differs or not s.eval_only:
            self.parts = world.together(lambda: stretches(corpus, len(self.final.sequences)))
        self.split_repeats = s.split_repeats
        self.others: dict[str, HeldOut] = {}
        # The val_datasets that a run begins with stay out of its batches for good.
        began = corpus.index.began
        self.kept_out: dict[str, Row] = dict((began or {}).get("val_datasets", {}))
        for name in dict.fromkeys([*self.kept_out, *s.val_datasets]):
            revision = self.kept_out.get(name, {}).get("revision")
            with other_corpus(name, revision, corpus, world) as other:
                world.together(partial(self.add, name, other, corpus, tokens))

    def add(self, name: str, other: Corpus, corpus: Corpus, tokens: int) -> None:
        s = corpus.s
        now = {"fingerprint": other.index.fingerprint, "revision": other.index.revision}
        if name in s.val_datasets:
            self.others[name] = HeldOut(other, tokens)
        if other is corpus:
            return
        if name in self.kept_out or not corpus.index.began:
            if self.kept_out.setdefault(name, now) != now:
                raise UserError("it has changed, and the run's batches depend on it. Restore it.")
            corpus.keep_out(other)
        elif not (corpus.index.earlier and name in scored_before(s)):
            refuse_if_trained_on(other, corpus)

    def describe(self) -> str:
        regular, final = self.regular[:, 1:].size, self.final.sequences[:, 1:].size
        return f"{regular:,} tokens" + (f" ({final:,} at the end)" if self.differs else "")

    def on_the_way(self, score: Score) -> Row:
        return {"val_loss": score(self.regular), **describe(self.regular)}

    def split(self, loss: float, score: Score) -> Row:
        sequences = self.final.sequences
        parts = [sequences[part] for part in self.parts] or [sequences]
        losses = [score(part, measure=loss_on_new_tokens) for part in parts]
        new = float(np.average(losses, weights=[len(part) for part in parts]))
        row: Row = {"copying_loss": loss - new, "new_tokens_loss": new}
        return row | {"new_tokens_parts": [round(each, 6) for each in losses]}

    @waiting("the last evaluation")
    def last(self, score: Score, known: Row | None) -> Row:
        row = dict(known or {})
        if not known:
            loss = score(self.regular)
            losses = [score(self.final.sequences[part]) for part in self.parts]
            if self.differs:
                row["curve_loss"] = loss  # on the text of the earlier steps, so that it has no jump
                loss = float(np.average(losses, weights=[len(part) for part in self.parts]))
            row |= self.final.entries(loss) | {"val_parts": [round(each, 6) for each in losses]}
            if self.split_repeats:
                row |= self.split(loss, score)
        for name, text in self.others.items():
            if f"val_loss/{name}" not in row:
                row |= text.entries(score(text.sequences), f"/{name}")
        return row
