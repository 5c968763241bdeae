"""Translate a line or a file with a trained encoder-decoder. Prints a line for each line.

python -m xsagpt translate out/multi30k --text="Two dogs play in the snow."
python -m xsagpt translate out/multi30k --file=captions.en > captions.de
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xsagpt.corpus.formats import clean
from xsagpt.settings.arguments import read_model_arguments
from xsagpt.system.console import UserError
from xsagpt.weights.load import SavedModel

from .pairs import lines, tidy
from .saved import SavedTranslator, SearchOptions


@dataclass(kw_only=True)
class TranslateOptions(SearchOptions):
    text: str | None = None  # a sentence, or one on each line
    file: str | None = None  # a sentence on each line


def main(argv: Sequence[str]) -> None:
    names, s = read_model_arguments(TranslateOptions, argv, __doc__)
    if len(names) > 1 or (s.text is None) == (s.file is None):
        raise UserError('give one run, and either --text="..." or --file=FILE')
    if clean(s.text or "")[1]:  # which is how Python passes on bytes that it cannot decode
        raise UserError(f"--text is not valid UTF-8: {s.text!a:.80}")
    if s.file is not None:
        texts = list(lines(Path(s.file).expanduser()))
    else:
        texts = [tidy(line) for line in str(s.text).split("\n")]
    translator = SavedTranslator(SavedModel(names[0], True), s)
    if long := translator.too_long(texts):
        raise UserError(
            f"{len(long)} line(s), first of all line {long[0]}, are too long for the block_size="
            f"{translator.model.config.block_size} of {names[0]}. Put a shorter sentence on each."
        )
    for line in translator.translate(texts):
        print(line)
