"""Latent attention (DeepSeek-V2, arXiv 2405.04434): keys and values come from one small vector.

Half of a key is made from that latent vector. The other half is shared by all heads, and RoPE
turns only that half. The cache holds the latent vector and the shared half, and nothing else.
"""

import torch
from torch import Tensor, nn

from xsagpt.model import Attention, GPTConfig, Inputs, Option, rope_angles, rotate, wide


class LatentAttention(Attention):
    latent_dim: Option[int | None] = None  # channels of the latent vector; None: n_embd / 2
    # Keys and values are made anew from the cache, so what a hook did to them could not be kept.
    hooks = ("change_mask", "change_logits", "weigh_logits", "kept_share", "change_output")

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        del self.c_attn
        latent = config.n_embd // 2 if self.latent_dim is None else self.latent_dim
        if latent < 1:
            raise ValueError(f"latent_dim={latent} must be positive")
        half = config.head_size // 2
        self.to_queries = nn.Linear(config.n_embd, self.width, bias=config.bias or config.qkv_bias)
        self.to_shared_key = nn.Linear(config.n_embd, half, bias=False)
        self.to_latent = nn.Linear(config.n_embd, latent, bias=False)
        self.latent_norm = nn.RMSNorm(latent, eps=config.norm_eps)
        self.from_latent = nn.Linear(latent, config.n_head * 3 * half, bias=False)

    @staticmethod
    def check(config: GPTConfig) -> None:
        if config.head_size % 4:
            raise ValueError(f"mla needs a multiple of 4 for head_dim, not {config.head_size}")
        if config.kv_heads != config.n_head:
            raise ValueError("mla shares keys and values in its own way: leave out n_kv_head")
        if config.value_residual and 0 < len(set(config.attn_layers or ())) < config.n_layer:
            raise ValueError("with value_residual, mla must be in all layers: drop attn_layers")

    def make_heads(self, inputs: Inputs) -> tuple[Tensor, ...]:
        config, x, half = self.config, inputs.x, self.config.head_size // 2
        q = self.to_queries(x).unflatten(-1, (config.n_head, -1))
        latent = self.latent_norm(wide(self.to_latent(x))).to(q.dtype)
        latent = inputs.history("latent", latent)  # (B, S, latent_dim)
        shared_half = inputs.history("shared key", self.to_shared_key(x))[:, :, None]

        heads = self.from_latent(latent).unflatten(-1, (config.n_head, -1))
        own_half, v = heads.split([half, 2 * half], dim=-1)
        if config.key_shift:
            own_half = inputs.mask.shift(own_half, 1)
        k, dtype = torch.cat([own_half, shared_half.expand_as(own_half)], dim=-1), q.dtype
        if config.qk_norm:
            q, k = self.q_norm(wide(q)), self.k_norm(wide(k))
        v = self.with_first_values(v, inputs)
        inputs.q, inputs.k = q, k[:, inputs.start :]

        if (rope := inputs.rope) is not None:
            if inputs.start:  # the earlier keys need their angles too
                rope = rope_angles(config, torch.arange(k.size(1), device=x.device)).to(rope)
            rope = rope[..., ::2]  # half as many channels, over the same range of speeds
            q = torch.cat([q[..., :half], rotate(q[..., half:], rope[:, inputs.start :])], dim=-1)
            k = torch.cat([k[..., :half], rotate(k[..., half:], rope)], dim=-1)
        return tuple(t.to(dtype).transpose(1, 2) for t in (q, k, v))
