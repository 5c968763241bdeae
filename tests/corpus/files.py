"""Writing small data sets, and indexing them."""

import json
from pathlib import Path

from tests import runs
from xsagpt.configurator import Settings
from xsagpt.corpus.index import open_index, pin_revision


def index(dataset, **settings):
    s = Settings(**runs.TINY | settings | {"dataset": dataset})
    return open_index(s, pin_revision(s))


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
