"""Text from a trained model.

python sample.py out/demo --start="def " --temperature=0.8 --top_k=50 --seed=1
"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from xsagpt import cli
from xsagpt.arguments import read_model_arguments
from xsagpt.console import UserError, notice
from xsagpt.corpus.formats import Records, reading
from xsagpt.device import autocast, choose_device
from xsagpt.generate import generate
from xsagpt.weights.load import load_model


@dataclass(kw_only=True)
class SampleSettings:
    start: str = ""  # the prompt, or FILE:path; empty: the start of a document
    num_samples: int = 1  # how many
    max_new_tokens: int = 500  # in each
    temperature: float = 0.8  # 0: always the likeliest token
    top_k: int = 200  # draw among so many tokens; 0: all
    seed: int = 1337  # the same seed gives the same text
    device: str = "auto"  # auto, cpu, mps, cuda or cuda:N
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of the matmuls


def read_prompt(start: str) -> str:
    if not start.startswith("FILE:"):
        return start
    with reading(start[5:]), Path(start[5:]).expanduser().open("rb") as file:
        return "".join(Records(file, start[5:], "text", None, 2**15))


def main(argv: Sequence[str]) -> None:
    names, s = read_model_arguments(SampleSettings, argv, __doc__)
    if len(names) > 1:
        raise UserError(
            f"sample takes one model, not {len(names)}. Quote a prompt that has spaces."
        )
    device, prompt = choose_device(s.device), read_prompt(s.start)
    model, tokenizer = load_model(names[0], str(device))
    ids = tokenizer.encode(prompt).tolist() or [tokenizer.eot]
    if len(ids) > model.config.block_size:
        notice(
            f"only the last {model.config.block_size} of the prompt's {len(ids)} tokens are seen"
        )
    idx, generator = torch.tensor([ids], device=device), torch.Generator().manual_seed(s.seed)
    for number in range(s.num_samples):
        print("-" * 40 + "\n" + prompt if number else prompt, end="")
        decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a token may end mid-character
        with autocast(device, getattr(torch, s.dtype)):
            for token in generate(model, idx, s.max_new_tokens, s.temperature, s.top_k, generator):
                print(decoder.decode(tokenizer.decode_bytes([int(token)])), end="", flush=True)
        print(decoder.decode(b"", final=True))


if __name__ == "__main__":
    cli.run(main)
