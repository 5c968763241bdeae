"""Judging the judge, against outputs that have a label already."""

import random
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from xsagpt.measure.faithfulness import Case, as_text, case_in, read_rows
from xsagpt.system.console import UserError

EACH_LABEL = 2  # outputs of one document. Balanced accuracy does not depend on the labels' shares
LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Labelled(NamedTuple):
    case: Case
    faithful: bool
    document: int
    held_out: bool  # from the choice of the threshold


def read_labelled(name: str, documents: int, seed: int) -> list[Labelled]:
    """A row's summary or answer is the output that was labelled. It may have a `reference` too."""
    by_source: dict[str, list[tuple[Case, bool]]] = defaultdict(list)
    for where, row in read_rows(name):
        case, label = case_in(row, where), LABELS.get(str(row.get("faithful")).strip().lower())
        if label is None:
            raise UserError(f"{where} needs true or false in 'faithful'")
        reference = "" if row.get("reference") is None else as_text(row["reference"])
        if case.question and not reference:
            raise UserError(f"{where} needs the right answer in 'reference'")
        case = case._replace(output=case.reference, reference=reference)
        by_source[case.source].append((case, label))
    rng, chosen = random.Random(seed), []
    for i, rows in enumerate(rng.sample([*by_source.values()], min(documents, len(by_source)))):
        for label in (True, False):
            alike = [case for case, own in rows if own == label]
            picked = rng.sample(alike, min(EACH_LABEL, len(alike)))
            chosen += [Labelled(case, label, i, i % 2 == 1) for case in picked]
    if len({(row.faithful, row.held_out) for row in chosen}) < 4:
        raise UserError(
            f"{name} is too small: each half of its documents needs a faithful and an unfaithful "
            "output. Give more, or raise samples."
        )
    return chosen


def recalls(passed: np.ndarray, faithful: np.ndarray) -> tuple[float, float]:
    """The share of faithful outputs that pass, and of the others that fail."""
    return float(passed[faithful].mean()), float(1 - passed[~faithful].mean())


def best_threshold(scores: np.ndarray, faithful: np.ndarray) -> float:
    levels = np.unique(scores)
    between = (levels[1:] + levels[:-1]) / 2
    return float(max(between, key=lambda t: sum(recalls(scores >= t, faithful)), default=0.5))


def calibrate(rows: list[Labelled], found: list[float], threshold: float | None) -> dict[str, Any]:
    """The threshold comes from half of the documents, and the accuracy from the other half."""
    faithful, documents, held = map(np.array, list(zip(*rows, strict=True))[1:])
    scores = np.array(found)
    if threshold is None:
        threshold = best_threshold(scores[~held], faithful[~held])
    passed = scores >= threshold
    kept, caught = recalls(passed[held], faithful[held])

    # Outputs of one document are alike, so the bootstrap draws documents.
    members = [np.flatnonzero(documents == document) for document in np.unique(documents[held])]
    rng, accuracies = np.random.default_rng(0), []
    for _ in range(2000):
        drawn = np.concatenate([members[i] for i in rng.integers(len(members), size=len(members))])
        if 0 < faithful[drawn].mean() < 1:
            accuracies.append(sum(recalls(passed[drawn], faithful[drawn])) / 2)
    return {
        "threshold": threshold,
        "balanced accuracy": (kept + caught) / 2,
        "interval": np.quantile(accuracies, [0.025, 0.975]).tolist(),
        "faithful passed": kept,
        "unfaithful caught": caught,
        "outputs": int(held.sum()),
        "documents": len(members),
        "rulings": [
            row.case._asdict() | {"faithful": row.faithful, "held_out": row.held_out, "score": x}
            for row, x in zip(rows, found, strict=True)
        ],
    }
