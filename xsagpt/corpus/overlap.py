"""Finding held-out text in training text, by comparing tokens.

Documents are compared whole. Text that does not come in documents, such as a book or nanoGPT's
characters, is compared in passages. Their starts are chosen by content, so that two copies are cut
alike wherever they lie.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

PASSAGE = 256  # tokens
SPACING = 128  # tokens from the start of one passage to that of the next, on average
REACH = 8 * SPACING  # tokens: the next passage is almost never further
SIEVE = 2**22  # entries
SAMPLED = np.array([3, 1009, 70001, 999983, 1999993, 2999999, 3999971, 524287])
Place = tuple[str, int]


class Excerpt(NamedTuple):
    """tokens[start:stop], with as much around it as shows the documents that it is part of."""

    tokens: np.ndarray
    start: int
    stop: int
    place: Place  # of tokens[0]: a file or a unit, and the offset in it
    opens: bool  # a document begins at tokens[0]
    closes: bool  # one ends at tokens[-1]
    running: bool  # it is from a text file that has no separators


def documents(text: Excerpt, eot: int | None) -> tuple[np.ndarray, np.ndarray]:
    """(starts, stops) of the whole documents that reach into the excerpt, without end-of-text."""
    marks = np.flatnonzero(text.tokens == eot) if eot is not None else np.empty(0, int)
    starts, stops = np.append(0, marks + 1), np.append(marks, len(text.tokens))
    wanted = (starts < stops) & (starts < text.stop) & (stops > text.start) & (len(marks) > 0)
    wanted[0] &= text.opens
    wanted[-1] &= text.closes
    return starts[wanted], stops[wanted]


def passages(text: Excerpt) -> np.ndarray:
    """Their starts: wherever a hash of the next eight tokens is among the highest."""
    stop = max(text.start, text.stop - PASSAGE + 8)
    mixed = text.tokens[text.start : stop].astype(np.uint16, copy=False)
    for shift, factor in ((1, 40503), (2, 25717), (4, 58831)):
        mixed = mixed[:-shift] * factor + mixed[shift:]  # modulo 2**16
    return text.start + np.flatnonzero(mixed >= 2**16 - 2**16 // SPACING)


def sketch(tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """A weak hash of each stretch, from its length and eight tokens, with no loop in Python."""
    lengths = stops - starts
    places = starts + (lengths * np.arange(1, 16, 2)[:, None] >> 4)  # (8, stretches)
    return (SAMPLED @ tokens[places] + lengths) % SIEVE


def exact(tokens: np.ndarray, start: int, stop: int) -> int:
    return xxhash.xxh3_64_intdigest(tokens[start:stop].data)


class HeldText:
    """Hashes of the text that must stay out of training. `eot` is None if no token means that."""

    def __init__(self, eot: int | None) -> None:
        self.eot, self.has_passages = eot, False
        self.sieve = np.zeros(SIEVE, bool)  # spares nearly all training text the exact hash
        # Where a document is, if it is held out only once: the rest of it there is no copy.
        self.places: dict[int, Place | None] = {}

    def add(self, text: Excerpt, own: bool) -> None:
        """`own` text is from the corpus that is trained on."""
        tokens, (source, offset) = text.tokens, text.place
        starts, stops = documents(text, self.eot)
        self.sieve[sketch(tokens, starts, stops)] = True
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            key, place = exact(tokens, start, stop), (source, offset + start)
            self.places[key] = place if own and self.places.get(key, place) == place else None
        in_documents = len(starts) and starts[0] <= text.start + 1 and stops[-1] >= text.stop - 1
        if (text.running or not in_documents) and len(starts := passages(text)):
            self.has_passages = True
            self.sieve[sketch(tokens, starts, starts + PASSAGE)] = True
            self.places |= {exact(tokens, start, start + PASSAGE): None for start in starts}

    def matches(self, text: Excerpt, starts: np.ndarray, stops: np.ndarray) -> Iterator[int]:
        source, offset = text.place
        for i in np.flatnonzero(self.sieve[sketch(text.tokens, starts, stops)]).tolist():
            here = source, offset + starts[i]
            if self.places.get(exact(text.tokens, starts[i], stops[i]), here) != here:
                yield i

    def copies(self, text: Excerpt) -> list[tuple[int, int]]:
        """Where the excerpt has held-out text, in order. The stretches may overlap."""
        starts, stops = documents(text, self.eot)
        found = [(starts[i] - 1, stops[i]) for i in self.matches(text, starts, stops)]
        if self.has_passages:
            starts = passages(text)
            # A copy begins and ends somewhere in the passages next to those that match.
            around = np.concatenate([[text.start], starts, [text.stop]])
            for i in self.matches(text, starts, starts + PASSAGE):
                start, stop = np.clip(around[[i, i + 2]], starts[i] - REACH, starts[i] + REACH)
                found.append((start, stop + PASSAGE))
        return sorted((int(start), int(stop)) for start, stop in found)

    def reaches(self, text: Excerpt, stretches: list[tuple[int, int]]) -> bool:
        """Whether a copy lies in one of the stretches, which are as `rest` gives them."""
        copies = [(start - text.start, stop - text.start) for start, stop in self.copies(text)]
        return any(a < stop and start < b for start, stop in copies for a, b in stretches)

    def rest(self, text: Excerpt) -> list[tuple[int, int]]:
        """The stretches that may be trained on, counted from the excerpt's start."""
        kept, done = [], text.start
        for start, stop in [*self.copies(text), (text.stop, text.stop)]:
            if start > done:
                kept.append((done - text.start, start - text.start))
            done = max(done, stop)
        return kept
