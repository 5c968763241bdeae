"""Data sets that 0.3.0 read by a guess, or trained on though they were held out."""

import json
from pathlib import Path

from tests.runs import documents

TEXTS = [text.replace("\n", " ") for text in documents(60)]
BOOK = "\n".join(TEXTS)


def rows(texts, column="text"):
    return "".join(json.dumps({"id": f"a{i}", column: text}) + "\n" for i, text in enumerate(texts))


def table(texts):
    return "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts))


ARTICLES = {f"{a}{b}_{b}{a}.txt": f"{a}{b} " * 50 for a in "abcdefg" for b in "hijk"}
FOLDERS = {
    "repeats": {"a.jsonl": rows(TEXTS + TEXTS[::-1])},
    "copies": {"a.txt": BOOK, "b.txt": BOOK},
    "marker": {"a.txt": "<|endoftext|>".join(TEXTS)},
    "column": {"a.jsonl": rows(TEXTS, "story")},
    "quoted": {"a.tsv": table(f'"say ""{text}"""' for text in TEXTS)},
    "unquoted": {"a.tsv": table(f'"Go," {text}' for text in TEXTS)},
    "table left out": {"train.jsonl": rows(TEXTS), "val.csv": "text\nheld out\n"},
    "mixed": {"a.txt": BOOK, "b.jsonl": rows(TEXTS[:9])},
    "labels": {
        "train.jsonl": rows(TEXTS),
        "labels.bin": "".join(c + "\0" for c in TEXTS[0][:6] * 99),
    },
    "title": ARTICLES | {"Val_Kilmer.txt": BOOK, "val.txt": BOOK[:500]},
    "sibling": {"books.txt": BOOK, "news.txt": BOOK[::-1], "books_eval.txt": BOOK[:500]},
    "no training file": {"val.txt": BOOK, "test.txt": BOOK[::-1]},
}
PAIRS = [(f"one {i}", f"eins {i}") for i in range(80)]
PAIR_FOLDERS = {
    "noted": {
        "train.tsv": "".join(f"{en}\t{de}\ta note\n" for en, de in PAIRS),
        "val.tsv": "".join(f"{en}\t{de}\n" for en, de in PAIRS[:9]),
    },
    "quoted pairs": {
        "train.tsv": "".join(f'"a ""{en}"""\t{de}\n' for en, de in PAIRS),
        "val.tsv": "".join(f"{en}\t{de}\n" for en, de in PAIRS[:9]),
    },
}


def write_folder(name):
    Path(name).mkdir()
    for file, text in (FOLDERS | PAIR_FOLDERS)[name].items():
        Path(name, file).write_text(text)
