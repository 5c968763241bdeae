"""A trained translator, from text to text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xsagpt.system import device as devices
from xsagpt.system.console import UserError, progress
from xsagpt.weights.load import SavedModel

from .batches import BPE_FILE, Bpe
from .model import END, PAD, Translator
from .search import beam_bytes, beam_search


@dataclass(kw_only=True)
class SearchOptions:
    beam: int = 4  # 1 is greedy
    length_penalty: float = 1.0  # beams are ranked by log-probability / length ** this
    batch_size: int = 32  # sentences at a time
    device: str = "auto"  # auto, cpu, mps, cuda or cuda:N

    def check(self) -> None:
        if min(self.beam, self.batch_size) < 1:
            raise ValueError(f"beam={self.beam} and batch_size={self.batch_size} must be positive")
        if self.length_penalty > 10:  # length ** penalty could overflow
            raise ValueError(f"length_penalty={self.length_penalty} must be at most 10")


class SavedTranslator:
    def __init__(self, source: SavedModel, s: SearchOptions) -> None:
        self.name, self.s, self.device = source.name, s, devices.choose_device(s.device)
        self.bpe = Bpe(source.folder / BPE_FILE)
        if source.record.get("data", {}).get("bpe") not in (None, self.bpe.digest):
            raise UserError(
                f"{source.folder / BPE_FILE} is not the one that the run was trained with"
            )
        model = source.load(self.device)
        assert isinstance(model, Translator)
        self.model = model

    def padded(self, rows: list[list[int]]) -> Tensor:
        tensors = [torch.tensor(row, device=self.device) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=PAD)

    def sentences_at_a_time(self, longest: int) -> int:
        """batch_size, or fewer if their beams would fill more than half of the memory."""
        length = min(longest + 1, self.model.config.block_size)
        beams = int(devices.capacity(self.device) / 2 / beam_bytes(self.model, length))
        if beams < self.s.beam:
            raise UserError(
                f"beam={self.s.beam} does not fit in the memory of {self.device}: for a sentence "
                f"of {length} tokens, {self.name} has room for {beams}"
            )
        return min(self.s.batch_size, beams // self.s.beam)

    def by_length(self, sentences: list[list[int]]) -> Iterator[list[int]]:
        """The numbers of those that are not empty, a batch at a time."""
        numbers = [n for n, ids in enumerate(sentences) if ids]
        numbers.sort(key=lambda n: len(sentences[n]))
        size = self.sentences_at_a_time(max(map(len, sentences), default=0))
        for start in progress(range(0, len(numbers), size), "batches"):
            yield numbers[start : start + size]

    def too_long(self, texts: Sequence[str]) -> list[int]:
        """The numbers, from 1, of the texts that do not fit in block_size with their end."""
        sentences = enumerate(self.bpe.encode(list(texts)), 1)
        return [n for n, ids in sentences if len(ids) >= self.model.config.block_size]

    def translate(self, texts: Sequence[str]) -> list[str]:
        """An empty line gives an empty line. Of one that is `too_long`, only the start is read."""
        sentences, room = self.bpe.encode(list(texts)), self.model.config.block_size - 1
        found = [""] * len(sentences)
        for numbers in self.by_length(sentences):
            source = self.padded([[*sentences[n][:room], END] for n in numbers])
            results = beam_search(self.model, source, self.s.beam, self.s.length_penalty)
            for number, ids in zip(numbers, results, strict=True):
                found[number] = self.bpe.decode(ids)
        return found
