"""The data of a stored run, opened as the run opened it, so that the same text is held out."""

from dataclasses import replace
from typing import Any

from xsagpt.configurator import Settings
from xsagpt.corpus.index import Index, open_index
from xsagpt.corpus.shards import Corpus
from xsagpt.corpus.sources import HubName, locate
from xsagpt.system.console import UserError

DATA_SETTINGS = (
    *("dataset", "text_column", "document_separator", "named_splits", "tokenizer"),
    *("val_fraction", "shuffle_mb", "block_size", "cache_dir", "cache_gb", "out_dir"),
)


def own_index(record: dict[str, Any], s: Settings) -> Index | None:
    """None if s.dataset is other data than the run's."""
    data, source = record["data"], locate(s.dataset)
    if data["hub"] != ([source.repo, source.config] if isinstance(source, HubName) else None):
        return None
    index = open_index(s, data["revision"], data)
    return index if index.fingerprint == data["fingerprint"] else None


def run_corpus(record: dict[str, Any], dataset: str | None = None, **changes: Any) -> Corpus | None:
    """The corpus of the run whose config.json is `record`. The caller closes it.

    `dataset` may spell its path in another way, or name a copy. If it is other data, the result is
    None. `changes` are settings, such as block_size.
    """
    own = {name: value for name, value in record["settings"].items() if name in DATA_SETTINGS}
    s = Settings(**own | changes)
    if dataset in (None, s.dataset):
        if not (index := own_index(record, s)):
            raise UserError(
                f"{s.dataset} is not what it was when the run began, so its held-out text is not "
                "known. Give the original with --dataset."
            )
        return Corpus(index, s)
    s = replace(s, dataset=dataset)
    try:
        index = own_index(record, s)
    except UserError:  # it cannot be read with the run's settings
        return None
    return Corpus(index, s) if index else None
