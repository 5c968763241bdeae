"""What a loader hands to the training loop."""

from typing import NamedTuple

import numpy as np


class Position(NamedTuple):
    shard: int = 0
    row: int = 0  # examples of that shard already used


class Batch(NamedTuple):
    tokens: np.ndarray  # a row for each example of the global batch
    hash: str
    position: Position  # where the next batch starts
    epoch: int  # from 0


class Batches:
    """One for each step. They follow from the data, the seed and the step alone."""

    def __next__(self) -> Batch:
        raise NotImplementedError

    def ready(self, timeout: float | None = None) -> bool:
        """Wait for the next one, if it is made in the background."""
        return True

    def close(self) -> None:
        """Stop any such work."""
