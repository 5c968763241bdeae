"""Gated DeltaNet (Yang et al., arXiv 2412.06464): a memory of fixed size in place of a softmax.

Each head has a D x D state S that maps keys to values. For each token it fades, is corrected
towards the new value, and is read:

    S = exp(g) S;   S += beta k (v - S^T k)^T;   output = S^T q
"""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xsagpt.model import GPTConfig, Inputs, Mixer, wide


class GatedDeltaNet(Mixer):
    honoured_masks = ("document_mask",)
    init_std: ClassVar = {"taps": 0.3}
    optimizers: ClassVar = {"taps": "adamw"}  # they are no stack of matrices

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        C, H, D = config.n_embd, config.n_head, config.head_size
        self.head_counts = [H, config.kv_heads, config.kv_heads]  # of q, k and v
        self.c_attn = nn.Linear(C, sum(self.head_counts) * D, bias=config.bias or config.qkv_bias)
        self.taps = nn.Parameter(torch.empty(4, sum(self.head_counts), D))
        self.to_beta = nn.Linear(C, H, bias=False)
        self.to_step = nn.Linear(C, H, bias=False)
        # Heads start with short and long memories: g = -rate x step.
        self.log_rate = nn.Parameter((16 * (1 - torch.rand(H))).log())
        step = torch.empty(H).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(step.expm1().log())  # softplus of it is `step`
        self.head_norm = nn.RMSNorm(D, eps=config.norm_eps)
        self.to_gate = nn.Linear(C, H * D, bias=False)
        self.c_proj = nn.Linear(H * D, C, bias=config.bias)
        if config.value_residual and layer > 0:
            self.first_value_share = nn.Parameter(torch.tensor([0.5]))

    @staticmethod
    def default_layers(n_layer: int) -> list[int]:
        return [layer for layer in range(n_layer) if layer % 4 != 3]

    def mix_tokens(self, inputs: Inputs) -> Tensor:
        x, H, D = inputs.x, self.config.n_head, self.config.head_size
        heads = self.c_attn(x).unflatten(-1, (-1, D))
        heads = F.silu(inputs.convolve("heads", wide(heads), self.taps))
        q, k, v = heads.split(self.head_counts, dim=2)  # (B, T, heads, D)
        q, k, v = unit(q) / math.sqrt(D), unit(k), self.with_first_values(v, inputs)
        k, v = (t.repeat_interleave(H // t.size(2), dim=2) for t in (k, v))
        beta = wide(self.to_beta(x)).sigmoid()  # (B, T, H)
        g = -wide(self.log_rate).exp() * F.softplus(wide(self.to_step(x)) + self.step_bias)

        state = inputs.state("memory", q.new_zeros(len(x), H, D, D))
        with torch.autocast(x.device.type, enabled=False):
            y, state = delta_rule(q, k, v, g, beta, inputs.place_in_document, state)
        inputs.keep("memory", state)
        y = self.head_norm(y).flatten(2) * F.silu(self.to_gate(x))
        return self.c_proj(y.to(x.dtype))


def unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def fade(log: Tensor, applies: Tensor) -> Tensor:
    """exp(log) where it applies, else 0. Also 0 where it is tiny, since denormals are slow."""
    return log.where(applies & (log > -40), -math.inf).exp()


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, place: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The recurrence above in N chunks of L tokens, so that only one small product is sequential.
    `place` (B, T) is 0 where a document begins. -> the output (B, T, H, D), and the last state."""
    B, T, H, D = q.shape
    L = min(T, max(16, min(D, 64)))

    def chunks(x: Tensor, fill: int = 0) -> Tensor:
        """(B, T, H, n) -> (N, B, H, L, n). The padding leaves the state as it is."""
        x = F.pad(x, (0, 0, 0, 0, 0, -T % L), value=fill)
        return x.unflatten(1, (-1, L)).permute(1, 0, 3, 2, 4).contiguous()

    q, k, v, beta = chunks(q), chunks(k), chunks(v), chunks(beta[..., None])
    G = chunks(g[..., None]).cumsum(3)
    document = (chunks(place[..., None, None], fill=1) == 0).cumsum(3)  # begun within the chunk
    causal = torch.ones(L, L, dtype=torch.bool, device=q.device).tril()
    between = fade(G - G.mT, causal & (document == document.mT))  # what is left at i of token j
    since_start = fade(G, document == 0)  # what is left at i of the chunk's first state

    # Each token's correction depends on those before it: a triangular system. The corrections
    # are `from_values - from_state @ S`, for the state S at the start of the chunk.
    identity = torch.eye(L, dtype=q.dtype, device=q.device)
    overlap = (beta * k) @ k.mT
    inverse = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True)
    inverse = inverse * between * beta.mT
    from_values, from_state = inverse @ v, inverse @ (since_start * k)

    keys_at_end = (between[..., -1, :, None] * k).mT  # (N, B, H, D, L)
    kept = since_start[..., -1:, :] * torch.eye(D, dtype=q.dtype, device=q.device)
    factors, terms = kept - keys_at_end @ from_state, keys_at_end @ from_values
    states = [state.flatten(0, 1)]
    for factor, term in zip(
        factors.flatten(1, 2).unbind(), terms.flatten(1, 2).unbind(), strict=True
    ):
        states.append(torch.baddbmm(term, factor, states[-1]))

    S = torch.stack(states[:-1]).unflatten(1, (B, H))
    y = (since_start * q) @ S + (q @ k.mT * between) @ (from_values - from_state @ S)
    return y.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :T], states[-1].unflatten(0, (B, H))
