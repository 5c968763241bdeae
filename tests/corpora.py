"""Small corpora: token shards, and sentence pairs."""

import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest


def llmc(tokens, version=1):
    magic, dtype = (20240801, np.uint32) if version == 7 else (20240520, np.uint16)
    return struct.pack("<256i", magic, version, len(tokens), *[0] * 253) + dtype(tokens).tobytes()


WORDS = {"one": "eins", "two": "zwei", "five": "fünf", "red": "rot", "dog": "Hund", "snow": "雪"}


def toy(count, seed):
    """Word for word, and backwards."""
    rng = random.Random(seed)
    sentences = [rng.sample(list(WORDS), rng.randint(2, 6)) for _ in range(count)]
    return [(" ".join(s), " ".join(WORDS[word] for word in reversed(s))) for s in sentences]


def as_rows(pairs):
    return [{"translation": {"de": de, "en": en}} for en, de in pairs]


def write_rows(path, pairs):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in as_rows(pairs)))


@pytest.fixture(autouse=True)
def toy_data(isolated):
    for seed, (split, count) in enumerate({"train": 600, "validation": 20, "test": 30}.items()):
        write_rows(f"toy/{split}.jsonl", toy(count, seed))
