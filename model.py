"""The network and its attention variants. With xsagpt/ops.py, it needs only torch.

Shapes: B batch, T new positions, S all positions so far (S = T without a cache), C n_embd,
H heads, D head_dim, V vocabulary.
"""

import math
import zlib
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__package__ = __package__ or "xsagpt"  # so that `import model` works in a clone

# Relative, so that an export loads where xsagpt is not installed.
from .ops import HeadLoss, blocked_attention, head_rows, softmax_in_place, wide


@dataclass(kw_only=True)
class Architecture:
    """A field added here is also a flag and a config key, with its comment as its help."""

    n_layer: int = 12  # blocks
    n_head: int = 12  # softmax maps per block
    n_embd: int = 768  # width of the residual stream
    head_dim: int | None = None  # channels per head; None: n_embd / n_head
    block_size: int = 1024  # context length in tokens, sinks not counted
    attn_mode: str = "sa"  # a key of ATTENTION in model.py
    attn_layers: tuple[int, ...] | None = None  # layers that use it, from 0; None: its default
    local_window: Literal["query", "layer", "head", "fixed"] = "query"  # what sets local's width
    xsa_gate: bool = False  # xsa removes only a learned share, tanh(alpha), starting from none
    n_sink: int = 0  # learned vectors placed before the tokens
    embed_norm: bool = True  # LayerNorm after the embedding
    pos_emb: Literal["rope", "learned"] = "rope"  # how positions are told apart
    rope_base: float = 10000.0  # base of RoPE's wavelengths
    gelu: Literal["exact", "tanh"] = "exact"  # GPT-2's weights need the tanh form
    bias: bool = False  # biases in the projections and LayerNorms
    dropout: float = 0.0  # on embeddings, attention weights and both residual branches

    @property
    def head_size(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    def check(self) -> None:
        for name in ("n_layer", "n_head", "n_embd", "head_dim", "block_size", "rope_base"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name}={value} must be positive")
        if self.n_sink < 0 or not 0 <= self.dropout < 1:
            raise ValueError(f"need n_sink={self.n_sink} >= 0 and 0 <= dropout={self.dropout} < 1")
        choices = {f.name: get_args(f.type) for f in fields(self) if get_origin(f.type) is Literal}
        for name, options in (choices | {"attn_mode": tuple(ATTENTION)}).items():
            if (value := getattr(self, name)) not in options:
                raise ValueError(f"{name}={value} is not one of {', '.join(options)}")
        if self.xsa_gate and self.attn_mode != "xsa":
            raise ValueError(f"xsa_gate=True needs attn_mode=xsa, not {self.attn_mode}")
        if self.head_dim is None and self.n_embd % self.n_head:
            raise ValueError(f"n_head={self.n_head} must divide n_embd={self.n_embd}")
        if self.pos_emb == "rope" and self.head_size % 2:
            raise ValueError(f"RoPE turns pairs of channels: head_dim={self.head_size} is odd")
        if not set(self.attn_layers or ()) <= set(range(self.n_layer)):
            raise ValueError(f"attn_layers={self.attn_layers} must lie in 0..{self.n_layer - 1}")
        ATTENTION[self.attn_mode].check(self)


@dataclass(kw_only=True)
class GPTConfig(Architecture):
    vocab_size: int = 50257  # real tokens; the embedding is padded to a multiple of 64

    def __post_init__(self) -> None:
        self.check()


def dropout(x: Tensor, p: float, module: nn.Module) -> Tensor:
    return F.dropout(x, p) if p and module.training else x


def rope_angles(config: GPTConfig, positions: Tensor) -> Tensor:
    """Cosines and sines (2, T, 1, D/2). Float32 angles are already off by 1e-3 at 16,384."""
    dtype = torch.float32 if positions.device.type == "mps" else torch.float64
    channels = torch.arange(0, config.head_size, 2, device=positions.device, dtype=dtype)
    angles = positions[:, None, None] * config.rope_base ** (-channels / config.head_size)
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rope: Tensor | None) -> Tensor:
    """RoPE on (B, T, H, D): channel c turns with channel c + D/2."""
    if rope is None:
        return x
    (a, b), cos, sin = x.chunk(2, dim=-1), rope[0], rope[1]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype)


class LayerCache:
    """What one layer remembers of earlier positions, in named buffers that are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.buffers: dict[str, Tensor] = {}

    def extend(self, name: str, new: Tensor) -> Tensor:
        """(B, H, T, D) in, (B, H, S, D) out. GPT.forward advances `length`."""
        B, H, T, D = new.shape
        if name not in self.buffers:
            self.buffers[name] = new.new_empty(B, H, self.capacity, D)
        self.buffers[name][:, :, self.length : self.length + T] = new
        return self.buffers[name][:, :, : self.length + T]


class Inputs(NamedTuple):
    """What a variant may need besides the rotated queries, keys and values."""

    x: Tensor  # (B, T, C) the layer's input
    q: Tensor  # (B, T, H, D) queries before RoPE
    k: Tensor  # (B, T, H, D) keys before RoPE
    rope: Tensor | None  # for `rotate`
    cache: LayerCache | None


class Attention(nn.Module):
    """Standard causal attention, and the base of every variant: override `attend`."""

    init_std: ClassVar[dict[str, float]] = {}  # for a variant's own parameters, by name

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.width = config.n_head * config.head_size
        self.c_attn = nn.Linear(config.n_embd, 3 * self.width, bias=config.bias)
        self.c_proj = nn.Linear(self.width, config.n_embd, bias=config.bias)

    @staticmethod
    def check(config: Architecture) -> None:
        """Raise ValueError if this variant cannot be built from `config`."""

    @staticmethod
    def default_layers(n_layer: int) -> range:
        return range(n_layer)

    def forward(self, x: Tensor, rope: Tensor | None, cache: LayerCache | None = None) -> Tensor:
        q, k, v = self.c_attn(x).unflatten(-1, (-1, self.config.head_size)).chunk(3, dim=2)
        inputs = Inputs(x, q, k, rope, cache)
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, rope), rotate(k, rope), v))
        if cache is not None:
            k, v = cache.extend("k", k), cache.extend("v", v)
        y = self.attend(q, k, v, inputs)
        return self.c_proj(y.to(v.dtype).transpose(1, 2).flatten(2))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        """q (B, H, T, D) is at the last T positions of k, v (B, H, S, D). -> (B, H, T, D)"""
        return self.softmax(q, k, v)

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        """Learned quantities for eval/similarity.py to show: one number, or (H,), each."""
        return {}

    def softmax(self, q: Tensor, k: Tensor, v: Tensor, *gaussian: Tensor) -> Tensor:
        """Causal softmax(q k^T / sqrt(D)) v, fused; or with a Gaussian's (centre, width) added."""
        T, S = q.size(2), k.size(2)
        p = self.config.dropout if self.config.dropout and self.training else 0.0
        wider = v.size(3) > q.size(3)  # which the fused kernels do not take
        if gaussian or (wider and q.is_cpu and T >= 256):  # there, cheaper than two fused calls
            return blocked_attention([wide(t).contiguous() for t in (q, k, v, *gaussian)], p)[0]
        if wider:
            return torch.cat([self.softmax(q, k, part) for part in v.split(q.size(3), 3)], dim=3)
        mask = None  # is_causal aligns the queries with the first keys, so it needs T == S
        if 1 < T < S:
            mask = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T)
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=p, is_causal=T == S)


class ExclusiveAttention(Attention):
    """XSA (arXiv 2603.09078): remove from each output its part along the token's own value."""

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.xsa_alpha = nn.Parameter(torch.zeros(config.n_head)) if config.xsa_gate else None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        y, own = wide(self.softmax(q, k, v)), wide(v[:, :, -q.size(2) :])  # 1e-12 is 0 in float16
        along = (y * own).sum(-1, keepdim=True) / (own * own).sum(-1, keepdim=True).clamp_min(1e-12)
        if self.xsa_alpha is not None:
            along = along * wide(self.xsa_alpha).tanh()[:, None, None]
        return y - along * own

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        return {} if self.xsa_alpha is None else {"gate": self.xsa_alpha.tanh()}


class DifferentialAttention(Attention):
    """Diff (arXiv 2410.05258): heads 2h and 2h+1 subtract their maps and share both values."""

    init_std: ClassVar = dict.fromkeys(["lambda_q1", "lambda_k1", "lambda_q2", "lambda_k2"], 0.1)
    depth: Tensor

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.lambda_q1, self.lambda_k1, self.lambda_q2, self.lambda_k2 = (
            nn.Parameter(torch.empty(config.head_size)) for _ in range(4)
        )
        # A tensor, so that all layers share one compiled graph; an integer, so no cast rounds it.
        self.register_buffer("depth", torch.tensor(layer), persistent=False)

    @staticmethod
    def check(config: Architecture) -> None:
        if config.n_head % 2:
            raise ValueError(f"diff pairs its heads, but n_head={config.n_head} is odd")

    def lambdas(self) -> tuple[Tensor, Tensor]:
        """(lambda, lambda_init)"""
        first = (wide(self.lambda_q1) * self.lambda_k1).sum().exp()
        second = (wide(self.lambda_q2) * self.lambda_k2).sum().exp()
        start = 0.8 - 0.6 * torch.exp(-0.3 * self.depth.to(first.dtype))
        return first - second + start, start

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"lambda": self.lambdas()[0]}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        lam, start = self.lambdas()
        both = torch.cat([v[:, 0::2], v[:, 1::2]], dim=-1)  # (B, H/2, S, 2D)
        y = wide(self.softmax(q, k, both.repeat_interleave(2, dim=1)))
        y = y[:, 0::2] - lam * y[:, 1::2]
        return y * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-5) * (1 - start)


class LocalAttention(Attention):
    """Gaussian localness (arXiv 1810.10182), causal: only keys 0..i place query i's window."""

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.local_hidden = nn.Linear(self.width, self.width)
        self.local_centre = nn.Linear(self.width, config.n_head)
        if config.local_window in ("query", "layer"):
            self.local_width = nn.Linear(self.width, config.n_head)
        if config.local_window == "layer":
            self.local_key_hidden = nn.Linear(self.width, self.width)
        if config.local_window == "head":
            self.local_z = nn.Parameter(torch.zeros(config.n_head))
        self.fused: Any = None  # a trainer's GPU kernel, once it is seen to agree with `softmax`

    @staticmethod
    def default_layers(n_layer: int) -> range:
        return range(max(1, n_layer // 2))

    def window(self, inputs: Inputs, S: int) -> tuple[Tensor, Tensor]:
        """Centre and width (B, H, T), in keys and in float32: bfloat16 cannot count to 257."""
        T, device = inputs.q.size(1), inputs.q.device
        n = torch.arange(S - T + 1, S + 1, device=device)  # keys that each query sees

        def share(linear: nn.Linear, hidden: Tensor) -> Tensor:
            with torch.autocast(device.type, enabled=False):
                z = F.linear(wide(hidden).tanh(), wide(linear.weight), wide(linear.bias))
            return z.sigmoid().mT

        hidden = self.local_hidden(inputs.q.flatten(2))
        centre = (n - 1) * share(self.local_centre, hidden)
        if self.config.local_window == "fixed":
            return centre, torch.full_like(centre, 10.0)
        if self.config.local_window == "head":
            return centre, (50 * wide(self.local_z).sigmoid() + 0.1)[:, None].expand_as(centre)
        if self.config.local_window == "layer":
            keys = inputs.k.flatten(2)
            if inputs.cache is not None:
                keys = inputs.cache.extend("unrotated", keys[:, None])[:, 0]
            mean = wide(keys).cumsum(1)[:, -T:] / n[:, None]
            hidden = self.local_key_hidden(mean.to(keys.dtype))
        return centre, n * share(self.local_width, hidden) + 0.1

    def attend(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        return (self.fused or self.softmax)(q, k, v, *self.window(inputs, k.size(2)))


class DifferentialAttention2(Attention):
    """Diff V2: a second query per head reads the same keys and values, and is gated out."""

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.second_query = nn.Linear(config.n_embd, self.width, bias=config.bias)
        self.second_gate = nn.Linear(config.n_embd, config.n_head, bias=False)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        second = rotate(self.second_query(inputs.x).view_as(inputs.q), inputs.rope).transpose(1, 2)
        lam = wide(self.second_gate(inputs.x)).sigmoid().mT[..., None]  # (B, H, T, 1)
        return self.softmax(q, k, v) - lam * self.softmax(second, k, v)

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"lambda": self.second_gate(inputs.x).sigmoid().mean((0, 1))}


ATTENTION: dict[str, type[Attention]] = {
    "sa": Attention,
    "xsa": ExclusiveAttention,
    "diff": DifferentialAttention,
    "local": LocalAttention,
    "diff2": DifferentialAttention2,
}


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd, bias=config.bias)
        self.gelu = nn.GELU("tanh" if config.gelu == "tanh" else "none")
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.gelu(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        variant, layers = ATTENTION[config.attn_mode], config.attn_layers
        chosen = layer in (variant.default_layers(config.n_layer) if layers is None else layers)
        self.p = config.dropout
        self.ln_1 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.attn = (variant if chosen else Attention)(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, rope: Tensor | None, cache: LayerCache | None = None) -> Tensor:
        x = x + dropout(self.attn(self.ln_1(x), rope, cache), self.p, self)
        return x + dropout(self.mlp(self.ln_2(x)), self.p, self)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, seed: int | None = None) -> None:
        super().__init__()
        self.config = config
        C, padded = config.n_embd, -(-config.vocab_size // 64) * 64
        self.transformer: Any = nn.ModuleDict({"wte": (embedding := nn.Embedding(padded, C))})
        if config.pos_emb == "learned":
            self.transformer.wpe = nn.Embedding(config.n_sink + config.block_size, C)
        norm = nn.LayerNorm if config.embed_norm else nn.Identity
        self.transformer.ln_e = norm(C, bias=config.bias)
        self.transformer.h = nn.ModuleList(Block(config, i) for i in range(config.n_layer))
        self.transformer.ln_f = nn.LayerNorm(C, bias=config.bias)
        self.sinks = nn.Parameter(torch.empty(config.n_sink, C)) if config.n_sink else None
        self.lm_head = nn.Linear(C, padded, bias=False, device="meta")
        self.lm_head.weight = embedding.weight
        self.softmax_in_place: Any = softmax_in_place  # here, so that a trainer can compile it
        self.logit_buffer = torch.empty(0)
        if not self.lm_head.weight.is_meta:
            self.init_weights(torch.initial_seed() if seed is None else seed)

    @torch.no_grad()
    def init_weights(self, seed: int) -> None:
        """Draw each parameter from (seed, its name): a variant's extras shift no shared weight."""
        for name, p in self.named_parameters():
            owner, _, leaf = name.rpartition(".")
            std = getattr(self.get_submodule(owner), "init_std", {}).get(leaf)
            if std is None and p.dim() >= 2:
                std = 0.02 / math.sqrt(2 * self.config.n_layer) if "c_proj" in name else 0.02
            if std is not None:  # drawn on the CPU, so that every device starts from the same
                generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
                p.copy_(torch.empty(p.shape, device="cpu").normal_(0, std, generator=generator))
            elif leaf == "bias":
                p.zero_()

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache(self.config.n_sink + self.config.block_size) for _ in self.transformer.h]

    def hidden(self, idx: Tensor, cache: list[LayerCache] | None = None) -> Tensor:
        """Tokens (B, T), following those in `cache` -> what the head reads (B, T, C)."""
        config, start = self.config, cache[0].length if cache else 0
        x = self.transformer.wte(idx)
        if self.sinks is not None and start == 0:
            x = torch.cat([self.sinks.expand(len(x), -1, -1), x], dim=1)
        end = start + x.size(1)
        if end - config.n_sink > config.block_size:
            raise ValueError(f"{end - config.n_sink} tokens exceed block_size={config.block_size}")
        positions, rope = torch.arange(start, end, device=idx.device), None
        if config.pos_emb == "rope":
            rope = rope_angles(config, positions).to(torch.promote_types(x.dtype, torch.float32))
        else:
            x = x + self.transformer.wpe(positions)
        x = dropout(self.transformer.ln_e(x), config.dropout, self)
        for i, block in enumerate(self.transformer.h):
            x = block(x, rope, cache[i] if cache else None)
        for layer in cache or ():
            layer.length = end
        return self.transformer.ln_f(x[:, x.size(1) - idx.size(1) :])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)[..., : self.config.vocab_size]  # padding ids never leave

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, cache: list[LayerCache] | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """(logits (B, T, V), None), or with targets (None, mean loss). Target -1 is skipped."""
        x, device = self.hidden(idx, cache), idx.device.type
        if targets is None:
            return self.logits(x), None
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        x, weight = x.flatten(0, 1).to(dtype), self.lm_head.weight
        shape = min(len(x), head_rows(device, len(weight))), len(weight)
        buffer, softmax = self.logit_buffer, self.softmax_in_place
        if not torch.is_grad_enabled():
            buffer, softmax = x.new_empty(shape), None
        elif (buffer.shape, buffer.dtype, buffer.device) != (shape, dtype, x.device):
            buffer = self.logit_buffer = x.new_empty(shape)  # kept, or it would fragment the heap
        with torch.autocast(device, enabled=False):
            vocab = self.config.vocab_size
            return None, HeadLoss.apply(x, weight, targets.flatten(), buffer, vocab, softmax)
