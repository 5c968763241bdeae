"""Text from a trained model.

python sample.py out/first --start="def " --temperature=0.8 --top_k=50 --seed=1
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Literal

import torch

from xsagpt.corpus.formats import open_text, reading
from xsagpt.measure.generate import generate
from xsagpt.settings.arguments import read_model_arguments
from xsagpt.system import cli
from xsagpt.system.console import UserError, notice
from xsagpt.system.device import autocast, choose_device
from xsagpt.weights.load import SavedModel


@dataclass(kw_only=True)
class SampleSettings:
    start: str = ""  # the prompt, or FILE:path; empty: the start of a document
    num_samples: int = 1  # how many
    max_new_tokens: int = 500  # in each
    temperature: float = 0.8  # 0: always the likeliest token
    top_k: int = 200  # draw among so many tokens; 0: all
    stop: bool | None = None  # end at a stop token; None: if the model's own files name any
    seed: int = 1337  # the same seed gives the same text
    device: str = "auto"  # auto, cpu, mps, cuda or cuda:N
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of the matmuls
    out_dir: str | None = None  # as in nanoGPT: the model, if none is named first
    init_from: str = "resume"  # as in nanoGPT: resume for out_dir, or a GPT-2 name
    compile: bool = False  # as in nanoGPT; it has no effect

    def models(self) -> list[str]:
        """Those that nanoGPT's flags name."""
        if self.init_from != "resume":
            return [self.init_from]
        return [self.out_dir] if self.out_dir else []


def read_prompt(start: str) -> str:
    if not start.startswith("FILE:"):
        return start
    with reading(start[5:]), Path(start[5:]).expanduser().open("rb") as file:
        return open_text(file, start[5:]).read()


def main(argv: Sequence[str]) -> None:
    names, s = read_model_arguments(SampleSettings, argv, __doc__)
    names = list(dict.fromkeys(names + s.models()))
    if len(names) > 1:
        raise UserError(
            f"sample takes one model, not {len(names)}. Quote a prompt that has spaces."
        )
    device, prompt = choose_device(s.device), read_prompt(s.start)
    source = SavedModel(names[0])
    model, tokenizer = source.load(device), source.codec
    source.tell_step()
    source.tell_sampling()
    has_its_own = tokenizer.file and tokenizer.file.roles
    stops = tokenizer.ends if (has_its_own if s.stop is None else s.stop) else set()
    ids = tokenizer.start + tokenizer.encode(prompt).tolist() or [tokenizer.eot]
    if len(ids) > model.config.block_size:
        notice(
            f"only the last {model.config.block_size} of the prompt's {len(ids)} tokens are seen"
        )
    idx = torch.tensor([ids], device=device)
    generator = torch.Generator().manual_seed(s.seed % 2**64)  # all that torch takes
    for number in range(s.num_samples):
        print("-" * 40 + "\n" + prompt if number else prompt, end="")
        tokens = generate(model, idx, s.max_new_tokens, s.temperature, s.top_k, generator)
        with autocast(device, getattr(torch, s.dtype)):
            new = takewhile(lambda token: token not in stops, map(int, tokens))
            for text in tokenizer.decode_stream(ids, new):
                print(text, end="", flush=True)
        print()


if __name__ == "__main__":
    cli.run(main)
