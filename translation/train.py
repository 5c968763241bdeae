"""Train an encoder-decoder on sentence pairs, or continue the run that out_dir holds.

python -m xsagpt translation config/multi30k.py --dataset=multi30k/ --attn_mode=local
torchrun --nproc_per_node=8 -m xsagpt translation config/wmt14_base.py
"""

from collections.abc import Sequence

from xsagpt import train
from xsagpt.settings.arguments import read_arguments
from xsagpt.system.console import UserError

from .settings import TranslationSettings


def main(argv: Sequence[str]) -> int:
    """train.py, which `languages` gives another network and other batches."""
    if not read_arguments(TranslationSettings, argv, __doc__).get("languages"):
        raise UserError("give the source's and the target's language, such as --languages=en,de")
    return train.main(argv)
