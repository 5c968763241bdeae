"""Small networks whose weights are large enough for every term to matter."""

import re
from pathlib import Path

import pytest
import torch

from xsagpt import model as network
from xsagpt.model import ATTENTION, GPT, GPTConfig

VARIANTS = {mode: {"attn_mode": mode} for mode in ATTENTION}
VARIANTS["xsa-gate"] = {"attn_mode": "xsa", "xsa_gate": True}
VARIANTS |= {
    f"local-{window}": {"attn_mode": "local", "local_window": window}
    for window in ("layer", "head", "fixed")
}
BACKBONE = {"norm": "rms", "mlp": "swiglu", "mlp_width": 40, "n_kv_head": 1, "qk_norm": True}
BACKBONE |= {"value_residual": True, "tie_head": False, "window": 11, "document_mask": True}
VARIANTS |= {mode: {"attn_mode": mode} for mode in ("xsa+diff", "xsa+local")}
VARIANTS["backbone"] = BACKBONE | {"attn_mode": "xsa+gate", "logit_cap": 3.0, "bigram_rows": 2}
VARIANTS["backbone"]["key_shift"] = True

PAGE = (Path(__file__).parent.parent / "docs/new-variant.md").read_text()
PARTS, OF_ATTENTION = PAGE.split("\n## Attention\n")
PART_EXAMPLES = {
    re.search(r"class (\w+)", code)[1]: code
    for code in re.findall(r"```python\n(.*?)```", PARTS, re.DOTALL)
}
EXAMPLE_CODE = "\n\n".join(
    re.findall(r"```python\n(?:[^`]*?\n\n\n)??(class .*?)```", OF_ATTENTION, re.DOTALL)
)
EXAMPLES = {"alibi": "Alibi", "softcap": "SoftCap", "sigmoid": "SigmoidAttention"}
EXAMPLES |= {
    "value_conv": "ValueConvolution",
    "neighbours": "Neighbours",
    "shared_keys": "SharedKeys",
}
EXAMPLES |= {"temperature": "Temperature", "half_rope": "HalfRope"}
EXAMPLES |= {"average": "MovingAverage"}
WITH_EXAMPLES = VARIANTS | {mode: {"attn_mode": mode} for mode in EXAMPLES}
_classes = dict(vars(network))
exec(EXAMPLE_CODE, _classes)


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    """In a test file that imports this, the docs' examples are entries of ATTENTION."""
    for mode, name in EXAMPLES.items():
        monkeypatch.setitem(ATTENTION, mode, ATTENTION.get(mode) or _classes[name])


def lively(dtype=torch.float64, **settings):
    shape = {"n_layer": 2, "n_head": 4, "n_embd": 24, "head_dim": 8, "block_size": 80}
    model = GPT(GPTConfig(**shape | {"vocab_size": 70} | settings), seed=0).to(dtype)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for p in model.parameters():
            p += 0.2 * torch.randn(p.shape, generator=generator)
    return model.eval()


def tokens(*shape, vocab=70, seed=2):
    """About one in twenty is the last id, which begins a document."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(vocab, shape, generator=generator)
    return drawn.masked_fill(torch.rand(shape, generator=generator) < 0.04, vocab - 1)
