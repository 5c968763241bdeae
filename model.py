"""The network, standard attention, and the variants of three papers: xsa, diff and local.

Coming from nanoGPT, read GPT.forward, GPT.hidden, Block, MLP and Attention.mix_tokens. Every part
gets `inputs` beside x: the tokens, RoPE's angles, the mask and the cache (xsagpt/net/inputs.py).
An idea subclasses one part. More are in ideas/, and docs/new-variant.md shows how to write one.

Shapes: B batch, T new positions, S all positions so far (S = T without a cache), C n_embd,
H heads, D head_dim, V vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__package__ = __package__ or "xsagpt"  # so that `import model` works in a clone

# Relative, so that an export loads where xsagpt is not installed.
from .net.assembly import check_ideas, class_for, stack
from .net.cache import LayerCache
from .net.initial import fan_in, initialised
from .net.inputs import ADDED_LOSS, Backend, Inputs
from .net.loss import head_loss
from .net.mixer import Mixer
from .net.modes import Modes
from .net.numerics import wide
from .net.ops import attention
from .net.part import Layer, Option  # noqa: F401 (ideas import Option from here)
from .net.rules import Mask, Rules, Score


@dataclass(kw_only=True)
class Architecture:
    """A field added here is also a flag and a config key, with its comment as its help."""

    n_layer: int = 12  # blocks
    n_head: int = 12  # softmax maps per block
    n_kv_head: int | None = None  # key and value heads, which groups of heads share; None: n_head
    n_embd: int = 768  # width of the residual stream
    head_dim: int | None = None  # channels per head; None: n_embd / n_head
    block_size: int = 1024  # context length in tokens, sinks not counted
    attn_mode: str = "sa"  # a name such as xsa, a file such as my_idea.py, or several joined by +
    idea: str | None = None  # the same, for ideas of any part: the MLP, the optimiser and so on
    options: dict[str, Any] = field(default_factory=dict)  # the ideas' own; each is also a flag
    attn_layers: tuple[int, ...] | None = None  # layers with attn_mode, from 0; None: its default
    local_window: Literal["query", "layer", "head", "fixed"] = "query"  # what sets local's width
    xsa_gate: bool = False  # xsa removes only a learned share, tanh(alpha), starting from none
    qk_norm: bool = False  # RMSNorm on each head's queries and keys
    key_shift: bool = False  # half of each key comes from the token before, which eases copying
    value_residual: bool = False  # mix the first layer's values into those of later layers
    window: int | None = None  # a query sees only the last so many keys, and the sinks
    document_mask: bool = False  # a query sees no earlier document
    n_sink: int = 0  # learned vectors placed before the tokens
    bigram_rows: int = 0  # a table for pairs of tokens, so many times the vocabulary; 0: none
    embed_norm: bool = True  # a norm after the embedding
    pos_emb: Literal["rope", "learned", "none"] = "rope"  # how positions are told apart
    rope_base: float = 10000.0  # base of RoPE's wavelengths
    rope_scaling: tuple[float, ...] = ()  # Llama 3's: factor, low and high turns, original length
    norm: Literal["layer", "rms"] = "layer"  # LayerNorm or RMSNorm
    norm_eps: float = 1e-5  # added under the root in the norms, qk_norm's too
    mlp: Literal["gelu", "swiglu", "relu2"] = "gelu"  # the MLP's activation
    mlp_width: int | None = None  # the MLP's hidden channels; None: 4 x n_embd
    gelu: Literal["exact", "tanh"] = "exact"  # GPT-2's weights need the tanh form
    tie_head: bool = True  # the head shares the embedding's weights
    logit_cap: float | None = None  # the head's logits z become cap x tanh(z / cap)
    bias: bool = False  # biases in the projections and LayerNorms
    qkv_bias: bool = False  # a bias for queries, keys and values even without `bias`, as in Qwen2
    init: Literal["gpt2", "fan_in"] = "gpt2"  # how the matrices start: see GPT.initial_std
    dropout: float = 0.0  # on embeddings, attention weights and both residual branches

    @property
    def head_size(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def label(self) -> str:
        """attn_mode and idea together, as in xsa+leaky."""
        if self.idea and self.attn_mode != "sa":
            return f"{self.attn_mode}+{self.idea}"
        return self.idea or self.attn_mode

    def check(self) -> None:
        sizes = ("n_layer", "n_head", "n_kv_head", "n_embd", "head_dim", "block_size", "mlp_width")
        for name in (*sizes, "window", "rope_base", "norm_eps", "logit_cap"):
            value = getattr(self, name)
            if value is not None and value <= 0:
                raise ValueError(f"{name}={value} must be positive")
        for name in ("n_sink", "bigram_rows"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name}={getattr(self, name)} must not be negative")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout={self.dropout} must be at least 0 and below 1")
        for setting in fields(self):
            value, choices = getattr(self, setting.name), get_args(setting.type)
            if get_origin(setting.type) is Literal and value not in choices:
                raise ValueError(f"{setting.name}={value} is not one of {', '.join(choices)}")
        if self.head_dim is None and self.n_embd % self.n_head:
            raise ValueError(f"n_head={self.n_head} must divide n_embd={self.n_embd}")
        if self.n_head % self.kv_heads:
            raise ValueError(f"n_kv_head={self.n_kv_head} must divide n_head={self.n_head}")
        if self.pos_emb == "rope" and self.head_size % 2:
            raise ValueError(f"RoPE turns pairs of channels: head_dim={self.head_size} is odd")
        if self.key_shift and self.head_size % 4:
            raise ValueError(f"key_shift needs a multiple of 4 for head_dim, not {self.head_size}")
        scaling = self.rope_scaling
        if scaling and not (len(scaling) == 4 and min(scaling) > 0 and scaling[1] < scaling[2]):
            raise ValueError(f"rope_scaling={scaling} is not four numbers such as 8,1,4,8192")
        if not set(self.attn_layers or ()) <= set(range(self.n_layer)):
            raise ValueError(f"attn_layers={self.attn_layers} must lie in 0..{self.n_layer - 1}")
        if self.xsa_gate and "xsa" not in ATTENTION.names_in(self):
            raise ValueError(f"xsa_gate=True needs attn_mode=xsa, not {self.attn_mode}")
        check_ideas(self, ATTENTION, Attention)


@dataclass(kw_only=True)
class GPTConfig(Architecture):
    vocab_size: int = 50257  # real tokens
    end_of_text: int = -1  # the id that begins a document; -1: the last

    def __post_init__(self) -> None:
        self.check()


def dropout(x: Tensor, p: float, module: nn.Module) -> Tensor:
    return F.dropout(x, p) if p and module.training else x


def rope_angles(config: GPTConfig, positions: Tensor) -> Tensor:
    """Cosines and sines (2, T, 1, D/2). Float32 angles are already off by 1e-3 at 16,384."""
    dtype = torch.float32 if positions.device.type == "mps" else torch.float64
    channels = torch.arange(0, config.head_size, 2, device=positions.device, dtype=dtype)
    speeds = config.rope_base ** (-channels / config.head_size)  # radians a position
    if config.rope_scaling:  # pairs that turn less than `low` times in `length` slow down
        factor, low, high, length = config.rope_scaling
        turns = length * speeds / (2 * math.pi)
        speeds = torch.lerp(speeds / factor, speeds, ((turns - low) / (high - low)).clamp(0, 1))
    angles = positions[:, None, None] * speeds
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rope: Tensor | None) -> Tensor:
    """RoPE on (B, T, H, D): channel c turns with channel c + D/2."""
    if rope is None:
        return x
    a, b = x.chunk(2, dim=-1)
    cos, sin = rope[0], rope[1]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype)


class Attention(Mixer):
    """Standard causal attention, and the base of every variant."""

    part_kind = "attention"
    honoured_masks = ("window", "document_mask")
    hooks: ClassVar[tuple[str, ...]] = (
        *("change_qkv", "change_normed_qk", "encode_positions", "change_mask", "change_logits"),
        *("weigh_logits", "kept_share", "change_output", "attend"),
    )
    maps_per_head: ClassVar[int] = 1  # softmax maps that `attend` merges into one head's output

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.width = config.n_head * config.head_size
        kv_width = config.kv_heads * config.head_size
        qkv_bias = config.bias or config.qkv_bias
        self.c_attn = nn.Linear(config.n_embd, self.width + 2 * kv_width, bias=qkv_bias)
        self.c_proj = nn.Linear(self.width, config.n_embd, bias=config.bias)
        if config.qk_norm:
            self.q_norm = nn.RMSNorm(config.head_size, eps=config.norm_eps)
            self.k_norm = nn.RMSNorm(config.head_size, eps=config.norm_eps)
        if config.value_residual and layer > 0:
            self.first_value_share = nn.Parameter(torch.tensor([0.5]))
        self.attending: tuple[Backend, Rules] | None = None  # for `softmax`, while `attend` runs

    def mix_tokens(self, inputs: Inputs) -> Tensor:
        q, k, v = self.make_heads(inputs)
        mask, score = self.change_mask(inputs.mask, inputs), self.change_logits(inputs)
        rules = Rules(mask, score, self.weigh_logits, self.kept_share)
        self.attending = inputs.backend, rules
        try:
            y = self.attend(q, k, v, inputs)
        finally:
            self.attending = None
        rules.check_followed(self)
        if not inputs.output_changed:  # an `attend` that is written anew leaves that to us
            y = self.changed_output(y, v, inputs)
        return self.c_proj(y.to(v.dtype).transpose(1, 2).flatten(2))

    def make_heads(self, inputs: Inputs) -> tuple[Tensor, ...]:
        """The new queries (B, H, T, D), and all keys and values so far (B, H, S, D)."""
        q, k, v = self.queries_keys_values(inputs.x, inputs)
        inputs.q, inputs.k, dtype = q, k, q.dtype

        q, k, v = self.change_qkv(q, k, v, inputs)
        if self.config.key_shift:  # in the slower half of RoPE's pairs
            pairs = k.size(3) // 2
            slow = torch.arange(k.size(3), device=k.device) % pairs >= pairs // 2
            k = torch.where(slow, inputs.recent("shifted keys", k, 2)[1], k)
        if self.config.qk_norm:
            q, k = self.q_norm(wide(q)), self.k_norm(wide(k))
        q, k = self.change_normed_qk(q, k, inputs)
        v = self.with_first_values(v, inputs)
        inputs.q, inputs.k = q, self.ungroup(k, dim=2)

        q, k = self.encode_positions(q, k, inputs)
        q, k, v = (t.to(dtype).transpose(1, 2) for t in (q, k, v))  # heads first
        if inputs.cache is not None:
            k, v = inputs.cache.extend("k", k), inputs.cache.extend("v", v)
        return q, self.ungroup(k, dim=1), self.ungroup(v, dim=1)

    def queries_keys_values(self, x: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
        config = self.config
        heads = self.c_attn(x).unflatten(-1, (-1, config.head_size))
        return heads.split([config.n_head, config.kv_heads, config.kv_heads], dim=2)

    def ungroup(self, x: Tensor, dim: int) -> Tensor:
        """Repeat keys or values, so that each query head has its group's."""
        group = self.config.n_head // self.config.kv_heads
        return x.repeat_interleave(group, dim) if group > 1 else x

    def softmax(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """softmax(q k^T / sqrt(D)) v over the visible keys, as changed by the hooks below.
        v may be wider than q."""
        if self.attending is None:
            raise ValueError("softmax applies the masks and the hooks, so call it inside `attend`")
        backend, rules = self.attending
        rules.followed = True
        return backend(q, k, v, rules, self.config.dropout if self.training else 0.0)

    def changed_output(self, y: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        """`change_output`, with y and each query's own value split into the same heads."""
        inputs.output_changed = True
        B, _, T, _ = y.shape
        shape = (B, T, self.config.n_head // self.maps_per_head, -1)
        y, own = (t.transpose(1, 2).reshape(shape).transpose(1, 2) for t in (y, v[:, :, -T:]))
        return self.change_output(y, own, inputs)

    # The hooks, in the order in which they run. A variant overrides only those that it needs.

    def change_qkv(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
        """(B, T, heads, D) each, straight from the projection."""
        return q, k, v

    def change_normed_qk(self, q: Tensor, k: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The same after qk_norm, which would undo any change of their size."""
        return q, k

    def encode_positions(self, q: Tensor, k: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """RoPE, or something in its place. The cache keeps the keys that this returns."""
        return rotate(q, inputs.rope), rotate(k, inputs.rope)

    def change_mask(self, mask: Mask, inputs: Inputs) -> Mask:
        """Hide more keys, with `mask.narrowed`."""
        return mask

    def change_logits(self, inputs: Inputs) -> Score | None:
        """Return a function (logit, batch, head, query position, key position) -> logit."""
        return None

    # In place of the softmax: logits (B, H, queries, keys), -inf where hidden -> weights.
    weigh_logits: Callable[..., Tensor] | None = None
    # A factor on each query's weights: the log-sum-exp of its logits (B, H, T) -> (B, H, T).
    kept_share: Callable[..., Tensor] | None = None

    def change_output(self, y: Tensor, own: Tensor, inputs: Inputs) -> Tensor:
        """y is each head's output, and `own` the query's own value: (B, heads, T, channels)."""
        return y

    def attend(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        """The whole thing. q (B, H, T, D) is at the last T positions of k and v (B, H, S, D)."""
        return self.changed_output(self.softmax(q, k, v), v, inputs)


class ExclusiveAttention(Attention):
    """XSA (arXiv 2603.09078): remove from each output its part along the token's own value."""

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        heads = config.n_head // self.maps_per_head
        self.xsa_alpha = nn.Parameter(torch.zeros(heads)) if config.xsa_gate else None

    def change_output(self, y: Tensor, own: Tensor, inputs: Inputs) -> Tensor:
        y, own = wide(y), wide(own)  # 1e-12 is 0 in float16
        along = (y * own).sum(-1, keepdim=True) / (own * own).sum(-1, keepdim=True).clamp_min(1e-12)
        if self.xsa_alpha is not None:
            along = along * wide(self.xsa_alpha).tanh()[:, None, None]
        return y - along * own

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        return {} if self.xsa_alpha is None else {"gate": self.xsa_alpha.tanh()}


class DifferentialAttention(Attention):
    """Diff (arXiv 2410.05258): heads 2h and 2h+1 subtract their maps and share both values."""

    init_std: ClassVar = {"lambda_q1": 0.1, "lambda_k1": 0.1, "lambda_q2": 0.1, "lambda_k2": 0.1}
    maps_per_head = 2
    depth: Tensor

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.lambda_q1 = nn.Parameter(torch.empty(config.head_size))
        self.lambda_k1 = nn.Parameter(torch.empty(config.head_size))
        self.lambda_q2 = nn.Parameter(torch.empty(config.head_size))
        self.lambda_k2 = nn.Parameter(torch.empty(config.head_size))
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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        lam, start = self.lambdas()
        both = torch.cat([v[:, 0::2], v[:, 1::2]], dim=-1)  # (B, H/2, S, 2D)
        y = wide(self.softmax(q, k, both.repeat_interleave(2, dim=1)))
        y = y[:, 0::2] - lam * y[:, 1::2]
        return y * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-5) * (1 - start)

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"lambda": self.lambdas()[0]}


@dataclass
class Gaussian:
    """local's change to the logits. A class, so that kernels and probes can read its fields."""

    centre: Tensor  # (B, H, T), counted among the keys that the query sees
    width: Tensor
    start: int
    mask: Mask

    def __call__(self, logit: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        centre, width = self.centre[b, h, i - self.start], self.width[b, h, i - self.start]
        distance = (self.mask.rank(b, i, j) - centre) / width
        return logit - 2 * distance * distance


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

    @staticmethod
    def default_layers(n_layer: int) -> range:
        return range(max(1, n_layer // 2))

    def change_logits(self, inputs: Inputs) -> Score:
        centre, width = self.window(inputs, inputs.start + inputs.x.size(1))
        return Gaussian(centre, width, inputs.start, inputs.mask)

    def window(self, inputs: Inputs, S: int) -> tuple[Tensor, Tensor]:
        """Centre and width (B, H, T), in keys and in float32: bfloat16 cannot count to 257."""
        T, device = inputs.q.size(1), inputs.q.device
        positions = torch.arange(S - T, S, device=device)
        n = inputs.mask.keys_seen(positions)[:, None]  # (B, 1, T) keys that each query sees

        def share(linear: nn.Linear, hidden: Tensor) -> Tensor:
            with torch.autocast(device.type, enabled=False):
                z = F.linear(wide(hidden).tanh(), wide(linear.weight), wide(linear.bias))
            return z.sigmoid().mT

        hidden = self.local_hidden(inputs.q.flatten(2))
        centre = (n - 1) * share(self.local_centre, hidden)
        if self.config.local_window == "fixed":
            return centre, torch.full_like(centre, 10.0)
        if self.config.local_window == "head":
            width = 50 * wide(self.local_z).sigmoid() + 0.1
            return centre, width[:, None].expand_as(centre)
        if self.config.local_window == "layer":
            mean = inputs.running_mean("keys", inputs.k.flatten(2))
            hidden = self.local_key_hidden(mean.to(inputs.k.dtype))
        return centre, n * share(self.local_width, hidden) + 0.1


# What attn_mode and idea can name: these classes, each file in ideas/, and any file by its path.
ATTENTION = Modes(
    __name__,
    {
        "sa": Attention,
        "xsa": ExclusiveAttention,
        "diff": DifferentialAttention,
        "local": LocalAttention,
    },
)


def make(part: type[Layer], config: GPTConfig, layer: int | None) -> Any:
    """That part, or the idea in its place. For xsa+gate, one class inherits from both."""
    return class_for(part, config, ATTENTION, layer)(config, layer)


class Norm(Layer):
    """LayerNorm or RMSNorm of the residual stream. Outside the blocks, `layer` is None."""

    part_kind = "norm"

    def __init__(self, config: GPTConfig, layer: int | None) -> None:
        super().__init__(config, layer)
        self.weight = nn.Parameter(torch.ones(config.n_embd))
        has_bias = config.bias and config.norm == "layer"
        self.bias = nn.Parameter(torch.zeros(config.n_embd)) if has_bias else None

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        weight = self.weight.to(x.dtype)  # FSDP gathers weights in bfloat16; x stays in float32
        if self.config.norm == "rms":
            return F.rms_norm(x, weight.shape, weight, self.config.norm_eps)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.layer_norm(x, weight.shape, weight, bias, self.config.norm_eps)


class MLP(Layer):
    part_kind = "mlp"

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        hidden = config.mlp_width or 4 * config.n_embd
        self.c_fc = nn.Linear(config.n_embd, hidden, bias=config.bias)
        if config.mlp == "swiglu":
            self.c_gate = nn.Linear(config.n_embd, hidden, bias=config.bias)
        self.c_proj = nn.Linear(hidden, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        hidden = self.c_fc(x)
        if self.config.mlp == "swiglu":
            hidden = F.silu(self.c_gate(x)) * hidden
        elif self.config.mlp == "relu2":
            hidden = F.relu(hidden) * hidden
        else:
            hidden = F.gelu(hidden, approximate="tanh" if self.config.gelu == "tanh" else "none")
        return self.c_proj(hidden)


class Block(Layer):
    part_kind = "block"

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.ln_1 = make(Norm, config, layer)
        self.attn = make(Attention, config, layer)
        self.ln_2 = make(Norm, config, layer)
        self.mlp = make(MLP, config, layer)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        p = self.config.dropout
        x = x + dropout(self.attn(self.ln_1(x, inputs), inputs), p, self)
        return x + dropout(self.mlp(self.ln_2(x, inputs), inputs), p, self)


class Network(type):
    """What `GPT(config, seed)` does around `__init__`, so that a subclass gets it too."""

    def __call__(
        cls, config: GPTConfig, seed: int | None = None, backends: list[Backend] | None = None
    ) -> Any:
        """`backends` has a faster form of `attention` for each layer: see kernels/choose.py."""
        idea = class_for(GPT, config, ATTENTION)
        chosen = cls if issubclass(cls, idea) else idea if cls is GPT else stack((idea, cls))
        # Weights that __init__ does not set are drawn from (seed, their name).
        model = initialised(lambda: type.__call__(chosen, config), seed)
        model.backends = backends or model.backends
        return model


class GPT(Layer, metaclass=Network):
    part_kind = "gpt"
    drawn: tuple[str, ...] = ()  # buffers that an idea drew at random, and did not ask to be saved

    def __init__(self, config: GPTConfig, *_: Any, **__: Any) -> None:
        """Call it as GPT(config, seed). `Network` takes the seed, and draws the weights."""
        super().__init__(config)
        self.backends: list[Backend] = [attention] * config.n_layer
        C = config.n_embd
        padded_vocab = 64 * math.ceil(config.vocab_size / 64)  # for faster matmuls
        self.transformer: Any = nn.ModuleDict()
        self.transformer.wte = nn.Embedding(padded_vocab, C)
        if config.pos_emb == "learned":
            self.transformer.wpe = nn.Embedding(config.n_sink + config.block_size, C)
        if config.bigram_rows:
            self.transformer.bigrams = nn.Embedding(config.bigram_rows * padded_vocab, C)
            self.bigram_shares = nn.Parameter(torch.full((config.n_layer,), 0.1))
        if config.embed_norm:
            self.transformer.ln_e = make(Norm, config, None)
        self.transformer.h = nn.ModuleList(make(Block, config, i) for i in range(config.n_layer))
        self.transformer.ln_f = make(Norm, config, None)
        self.sinks = nn.Parameter(torch.empty(config.n_sink, C)) if config.n_sink else None
        self.lm_head = nn.Linear(C, padded_vocab, bias=False)
        if config.tie_head:
            self.lm_head.weight = self.transformer.wte.weight

    def initial_std(self, name: str, weight: Tensor) -> float:
        """For each matrix that its module gave no value. It is drawn from (seed, name), so an
        idea's extra weights shift none of those that it shares with the baseline."""
        config, owner = self.config, self.get_submodule(name.rpartition(".")[0])
        into_stream = "c_proj" in name.split(".")  # these add up along the residual stream
        if name == "transformer.bigrams.weight":
            return 0.0
        if config.init == "gpt2":
            return 0.02 / math.sqrt(2 * config.n_layer) if into_stream else 0.02
        if into_stream or name == "lm_head.weight":  # no block, and no token, has a say at first
            return 0.0
        if (isinstance(owner, nn.Embedding) or name == "sinks") and not config.tie_head:
            return 1.0
        return 1 / math.sqrt(fan_in(owner, weight))  # outputs start as large as inputs

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache(self.config.n_sink + self.config.block_size) for _ in self.transformer.h]

    def inputs_for(self, idx: Tensor, cache: LayerCache | None, shared: dict[str, Any]) -> Inputs:
        """What every part gets beside x: the tokens, RoPE's angles and the mask."""
        config, start = self.config, cache.length if cache else 0
        end_of_text = config.end_of_text % config.vocab_size
        tokens = idx if start else F.pad(idx, (config.n_sink, 0), value=end_of_text)
        end = start + tokens.size(1)
        if end - config.n_sink > config.block_size:
            raise ValueError(f"{end - config.n_sink} tokens exceed block_size={config.block_size}")
        rope, document_starts = None, None
        if config.pos_emb == "rope":
            dtype = torch.promote_types(self.transformer.wte.weight.dtype, torch.float32)
            rope = rope_angles(config, torch.arange(start, end, device=idx.device)).to(dtype)
        if config.document_mask:
            so_far = cache.history("tokens", tokens) if cache else tokens
            positions = torch.arange(end, device=idx.device)
            begins = (so_far == end_of_text) & (positions >= config.n_sink)
            document_starts = (positions * begins).cummax(dim=1).values
        mask = Mask(config.window, config.n_sink, document_starts)
        return Inputs(tokens, rope, mask, shared, cache)

    def embed(self, idx: Tensor, inputs: Inputs) -> Tensor:
        """Tokens (B, T) -> the first block's input, with any sinks in front."""
        x = self.transformer.wte(idx)
        if self.sinks is not None and inputs.start == 0:
            x = torch.cat([self.sinks.expand(len(x), -1, -1), x], dim=1)
        if self.config.pos_emb == "learned":
            x = x + self.transformer.wpe(inputs.positions)
        if self.config.embed_norm:
            x = self.transformer.ln_e(x, inputs)
        return dropout(x, self.config.dropout, self)

    def bigram_vectors(self, inputs: Inputs) -> Tensor:
        """(B, T, C) a learned vector for each token together with the one before it."""
        # 0 stands for a sink, and for no token.
        tokens = (inputs.tokens + 1) * (inputs.positions >= self.config.n_sink)
        previous, table = inputs.earlier("bigrams", tokens, 1), self.transformer.bigrams
        return table((1_000_003 * previous + tokens) % table.num_embeddings)  # a hash

    def add_bigrams(self, x: Tensor, share: Tensor, bigrams: Tensor) -> Tensor:
        """Before each block. A method, so that a GPU can compile it into one pass over x."""
        return x + share * bigrams

    def hidden(
        self,
        idx: Tensor,
        cache: list[LayerCache] | None = None,
        shared: dict[str, Any] | None = None,
    ) -> Tensor:
        """Tokens (B, T), following those in `cache` -> what the head reads (B, T, C)."""
        inputs = self.inputs_for(idx, cache[0] if cache else None, {} if shared is None else shared)
        x = self.embed(idx, inputs)
        if self.config.bigram_rows:
            bigrams, shares = self.bigram_vectors(inputs), self.bigram_shares.unbind()
        for i, block in enumerate(self.transformer.h):
            if self.config.bigram_rows:
                x = self.add_bigrams(x, shares[i], bigrams)
            x = block(x, inputs.for_layer(cache[i] if cache else None, self.backends[i]))
        x = self.transformer.ln_f(x, inputs)
        for layer in cache or ():
            layer.advance(x.size(1))
        return x[:, x.size(1) - idx.size(1) :]  # without the sinks

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)[..., : self.config.vocab_size]  # padding ids never leave
        if cap := self.config.logit_cap:
            logits = cap * torch.tanh(wide(logits) / cap)
        return logits

    def summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The training loss of some tokens: logits (N, V), and targets (N,) or -1 to skip one."""
        return F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")

    def training_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The mean of `summed_loss`, a few hundred tokens at a time, so that the logits of a whole
        batch are never held."""
        return head_loss(self, hidden, targets)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, cache: list[LayerCache] | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """(logits (B, T, V), None), or with targets (None, mean loss). A target < 0 is skipped."""
        shared: dict[str, Any] = {}
        hidden = self.hidden(idx, cache, shared)
        if targets is None:
            return self.logits(hidden), None
        if not self.training:  # the plain cross-entropy, whatever an idea adds in training
            return None, head_loss(self, hidden, targets)
        loss = self.training_loss(hidden, targets)
        return None, loss + shared[ADDED_LOSS] if ADDED_LOSS in shared else loss
