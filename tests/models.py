"""Small networks whose weights are large enough for every term to matter."""

import torch

from xsagpt.model import ATTENTION, GPT, GPTConfig

VARIANTS = {mode: {"attn_mode": mode} for mode in ATTENTION}
VARIANTS["xsa-gate"] = {"attn_mode": "xsa", "xsa_gate": True}
VARIANTS |= {
    f"local-{window}": {"attn_mode": "local", "local_window": window}
    for window in ("layer", "head", "fixed")
}


def lively(dtype=torch.float64, **settings):
    shape = {"n_layer": 2, "n_head": 4, "n_embd": 24, "head_dim": 8, "block_size": 80}
    model = GPT(GPTConfig(**shape | {"vocab_size": 70} | settings), seed=0).to(dtype)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for p in model.parameters():
            p += 0.2 * torch.randn(p.shape, generator=generator)
    return model.eval()


def tokens(*shape, vocab=70, seed=2):
    return torch.randint(vocab, shape, generator=torch.Generator().manual_seed(seed))
