"""The parts of xsagpt that are timed. Each function sets one up and returns its work."""

import shutil
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from itertools import islice

import torch

from xsagpt import train
from xsagpt.benchmark.peers import neox_model, random_batch
from xsagpt.benchmark.race import Work
from xsagpt.configurator import Settings
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.loader import Position, batches
from xsagpt.corpus.shards import Corpus
from xsagpt.measure.generate import generate
from xsagpt.model import GPT
from xsagpt.parallel.world import World
from xsagpt.system import device as devices
from xsagpt.system.console import waiting
from xsagpt.tokens.tokenizer import gpt2_vocabulary
from xsagpt.training.compile import backends_for, parallelise
from xsagpt.training.run import build

PROMPT = 32  # tokens


def alone(s: Settings) -> World:
    device = devices.choose_device(s.device)
    return World(device, devices.choose_dtype(s.dtype, device))


def open_data(s: Settings) -> Corpus:
    return Corpus(open_index(s, pin_revision(s)), s)


def step(s: Settings) -> Work:
    """train.py's own step."""
    world, tokens = alone(s), random_batch(s)
    with devices.deterministic(s.deterministic):
        parts = build(s, world)

    def work() -> None:
        with devices.deterministic(s.deterministic):
            train.train_step(parts, tokens, 0, s, world)

    return work


def block(s: Settings) -> Work:
    """Forward and backward through one block of the variant, on one sequence."""
    world = alone(s)
    config = replace(s, n_layer=1, attn_layers=(0,), n_sink=0).model_config(2)
    backends = backends_for(config, s, world)
    with world.device:
        model = GPT(config, None, backends)
        x = torch.randn(1, s.block_size, s.n_embd, requires_grad=True)
        inputs = model.inputs_for(torch.zeros(1, s.block_size, dtype=torch.long), None, {})
    layer = parallelise(model, s, world).get_submodule("transformer.h.0")

    def work() -> None:
        with world.autocast():
            inputs.shared.clear()
            y = layer(x, inputs.for_layer(None, model.backends[0]))
        torch.autograd.grad(y, [x, *layer.parameters()], x.detach(), allow_unused=True)

    return work


def sampler(s: Settings, new_tokens: int) -> Work:
    world = alone(s)
    model = GPT(s.model_config()).to(world.device, world.dtype).eval()
    prompt = torch.arange(PROMPT, device=world.device)[None]
    return lambda: list(generate(model, prompt, new_tokens, temperature=0.8, top_k=200))


def their_sampler(s: Settings, new_tokens: int) -> Work:
    world = alone(s)
    model = neox_model(s).to(world.device, world.dtype).eval()
    prompt = torch.arange(PROMPT, device=world.device)[None]
    options = {"do_sample": True, "temperature": 0.8, "top_k": 200, "eos_token_id": None}
    return lambda: model.generate(prompt, max_new_tokens=new_tokens, use_cache=True, **options)


def matmul(s: Settings) -> Work:
    world, n = alone(s), matmul_size(s)
    a, b, out = (torch.randn(n, n, device=world.device, dtype=world.dtype) for _ in range(3))
    return lambda: torch.mm(a, b.T, out=out)


def matmul_size(s: Settings) -> int:
    world = alone(s)
    emulated = world.dtype not in (torch.float32, devices.choose_dtype("auto", world.device))
    return 8192 if world.device.type == "cuda" else 256 if emulated else 2048


@waiting("timing the loader")
def loader_rates(s: Settings) -> dict[str, float]:
    """Tokens a second into an empty cache with one worker, and then out of that cache."""
    with tempfile.TemporaryDirectory() as folder:
        if s.tokenizer_name.startswith("gpt2"):
            shutil.copytree(gpt2_vocabulary(s.cache_dir).parent, f"{folder}/gpt2")
        s = replace(s, cache_dir=folder, data_workers=1)
        with closing(open_data(s)) as corpus:
            units = corpus.shard_units("train", 0)
            corpus.unit_length(units[0])  # starts the worker
            start = time.perf_counter()
            tokens = sum(map(corpus.unit_length, units[1:]))
            rates = {"tokenising, one core": tokens / (time.perf_counter() - start)}
            corpus.shard("train", 1).close()  # else it would be tokenised while reading is timed
            with closing(batches(corpus, Position())) as stream:
                start = time.perf_counter()
                read = sum(
                    b.tokens[:, 1:].size for b in islice(stream, tokens // s.step_tokens + 1)
                )
                return rates | {"reading shards": read / (time.perf_counter() - start)}
