"""Other implementations at our shape and precision, each with its fastest settings."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xsagpt.benchmark.race import Work
from xsagpt.configurator import Settings
from xsagpt.model import rope_angles, rotate
from xsagpt.system import device as devices
from xsagpt.tokens.tokenizer import vocab_size


def random_batch(s: Settings) -> np.ndarray:
    shape = (s.step_tokens // s.block_size, s.block_size + 1)
    return np.random.default_rng(0).integers(vocab_size(s.tokenizer_name), size=shape)


def padded_vocabulary(s: Settings) -> int:
    return -(-vocab_size(s.tokenizer_name) // 64) * 64


class PlainGPT(nn.Module):
    """The sa network as anyone would write it, with all its logits at once."""

    def __init__(self, s: Settings) -> None:
        super().__init__()
        C, A, self.heads = s.n_embd, s.n_head * s.head_size, s.n_head
        self.embedding = nn.Embedding(padded_vocabulary(s), C)
        self.first, self.last = nn.LayerNorm(C, bias=s.bias), nn.LayerNorm(C, bias=s.bias)
        shapes = [(C, 3 * A), (A, C), (C, 4 * C), (4 * C, C)]
        self.layers: Any = nn.ModuleList(
            nn.ModuleList(
                [nn.LayerNorm(C, bias=s.bias) for _ in range(2)]
                + [nn.Linear(*shape, bias=s.bias) for shape in shapes]
            )
            for _ in range(s.n_layer)
        )
        self.rope = nn.Buffer(rope_angles(s.model_config(1), torch.arange(s.block_size)).float())
        for p in self.parameters():
            if p.dim() == 2:
                nn.init.normal_(p, std=0.02)

    def forward(self, idx: Tensor, targets: Tensor) -> Tensor:
        x = self.first(self.embedding(idx))
        for norm_1, norm_2, qkv, out, up, down in self.layers:
            q, k, v = qkv(norm_1(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
            q, k, v = (t.transpose(1, 2) for t in (rotate(q, self.rope), rotate(k, self.rope), v))
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + out(y.transpose(1, 2).flatten(2))
            x = x + down(F.gelu(up(norm_2(x))))
        logits = F.linear(self.last(x), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def neox_model(s: Settings) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.GPTNeoXConfig(
        vocab_size=padded_vocabulary(s),
        hidden_size=s.n_embd,
        num_hidden_layers=s.n_layer,
        num_attention_heads=s.n_head,
        intermediate_size=4 * s.n_embd,
        max_position_embeddings=s.block_size,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
        use_parallel_residual=False,
        attention_bias=s.bias,
        tie_word_embeddings=True,
        attn_implementation="sdpa",
    )
    return transformers.GPTNeoXForCausalLM(config)


def stepper(model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], s: Settings) -> Work:
    """A whole step."""
    device = devices.choose_device(s.device)
    dtype = devices.choose_dtype(s.dtype, device)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-6, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    if s.compile and devices.can_compile(device):
        loss = torch.compile(loss, dynamic=False)
    tokens = torch.from_numpy(random_batch(s)).to(device)
    batches = [(b[:, :-1].contiguous(), b[:, 1:].contiguous()) for b in tokens.split(s.batch_size)]

    def step() -> None:
        for idx, targets in batches:
            with devices.autocast(device, dtype):
                share = loss(idx, targets) / len(batches)
            scaler.scale(share).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def plain(s: Settings) -> Work:
    model = PlainGPT(s)
    return stepper(model, model, s)


def neox(s: Settings) -> Work:
    model = neox_model(s)

    def loss(idx: Tensor, targets: Tensor) -> Tensor:
        logits = model(idx, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    return stepper(model, loss, s)


def nanogpt(s: Settings, checkout: str) -> Work:
    spec = importlib.util.spec_from_file_location("nano", Path(checkout).expanduser() / "model.py")
    assert spec and spec.loader
    module = sys.modules["nano"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    names = ("n_layer", "n_head", "n_embd", "block_size", "bias")
    shape = {name: getattr(s, name) for name in names}
    with redirect_stdout(None):  # it announces its size
        model = module.GPT(module.GPTConfig(vocab_size=padded_vocabulary(s), **shape))
    return stepper(model, lambda idx, targets: model(idx, targets)[1], s)
