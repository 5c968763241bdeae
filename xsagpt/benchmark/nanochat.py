"""nanochat's network and optimiser, from a checkout, on our batches and at our shape."""

import importlib
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch

from xsagpt.benchmark.learning import Learner
from xsagpt.benchmark.subjects import alone
from xsagpt.configurator import Settings
from xsagpt.system import device as devices
from xsagpt.tokens.tokenizer import vocab_size

# The values of its training script, which cannot be imported.
RATES = {"embedding_lr": 0.3, "unembedding_lr": 0.008, "matrix_lr": 0.02, "scalar_lr": 0.5}
WARMUP_STEPS, DECAY_SHARE, LAST_RATE = 40, 0.65, 0.05


def schedule(step: int, steps: int) -> tuple[float, float]:
    """The factor on its rates, and Muon's momentum."""
    decay = [(1 - DECAY_SHARE) * steps, steps]
    factor = np.interp(step, decay, [1, LAST_RATE])
    momentum = np.interp(step, *(([0, 400], [0.85, 0.97]) if step < 400 else (decay, [0.97, 0.9])))
    return (step + 1) / WARMUP_STEPS if step < WARMUP_STEPS else float(factor), float(momentum)


def learner(checkout: str, rates: dict[str, float], s: Settings) -> Learner:
    """`rates` replace those in RATES. It gets no window, which would slow it on a CPU."""
    world = alone(s)
    os.environ["NANOCHAT_DTYPE"] = str(world.dtype).removeprefix("torch.")
    sys.path.append(str(Path(checkout).expanduser()))
    theirs = importlib.import_module("nanochat.gpt")
    shape = {"n_layer": s.n_layer, "n_head": s.n_head, "n_kv_head": s.n_head, "n_embd": s.n_embd}
    vocabulary = vocab_size(s.tokenizer_name)
    config = theirs.GPTConfig(s.block_size, vocabulary, **shape, window_pattern="L")
    torch.manual_seed(s.seed)
    with redirect_stdout(None), world.device:
        model = theirs.GPT(config)
        model.init_weights()
        optimizer = model.setup_optimizer(**RATES | rates)
    compiled = s.compile and devices.can_compile(world.device)
    net = torch.compile(model, dynamic=False) if compiled else model

    def split(tokens: np.ndarray) -> list[tuple[torch.Tensor, torch.Tensor]]:
        rows = world.send(tokens).split(s.batch_size)
        return [(batch[:, :-1].contiguous(), batch[:, 1:].contiguous()) for batch in rows]

    def step(tokens: np.ndarray, done: int) -> None:
        for idx, targets in split(tokens):
            (net(idx, targets) * (len(idx) / len(tokens))).backward()
        factor, momentum = schedule(done, s.max_iters)
        for group in optimizer.param_groups:
            group["lr"] = factor * group["initial_lr"]
            if group["kind"] == "muon":
                group["momentum"] = momentum
        optimizer.step()
        model.zero_grad()

    @torch.no_grad()
    def loss(tokens: np.ndarray) -> float:
        total = sum(model(idx, targets).item() * len(idx) for idx, targets in split(tokens))
        return total / len(tokens)

    return Learner(step, loss)
