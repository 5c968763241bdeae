"""The network in dense float64, a head at a time, sharing no code with model.py."""

import math

import torch


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def layer_norm(w, name, x):
    centred = x - x.mean(-1, keepdim=True)
    scaled = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return scaled * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)


def turned(c, x):
    """RoPE on one head (T, D), as complex multiplication."""
    if c.pos_emb != "rope":
        return x
    half = x.shape[1] // 2
    rates = torch.tensor([c.rope_base ** (-i / half) for i in range(half)], dtype=torch.float64)
    z = torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * count(x)[:, None] * rates)
    return torch.cat([z.real, z.imag], 1)


def count(x):
    return torch.arange(len(x), dtype=torch.float64)


def weights(c, q, k, bias=0):
    scores = turned(c, q) @ turned(c, k).T / math.sqrt(q.shape[1]) + bias
    return scores.masked_fill(count(q)[None] > count(q)[:, None], -math.inf).softmax(1)


def sa(c, w, layer, x, q, k, v):
    return [weights(c, q[h], k[h]) @ v[h] for h in range(c.n_head)]


def xsa(c, w, layer, x, q, k, v):
    out = []
    for h, y in enumerate(sa(c, w, layer, x, q, k, v)):
        gate = w["attn.xsa_alpha"][h].tanh() if c.xsa_gate else 1
        share = torch.einsum("td,td->t", y, v[h]) / v[h].square().sum(1).clamp_min(1e-12)
        out.append(y - gate * share[:, None] * v[h])
    return out


def diff(c, w, layer, x, q, k, v):
    start = 0.8 - 0.6 * math.exp(-0.3 * layer)
    one, two = (torch.dot(w[f"attn.lambda_q{i}"], w[f"attn.lambda_k{i}"]).exp() for i in (1, 2))
    out = []
    for h in range(0, c.n_head, 2):
        both = weights(c, q[h], k[h]) - (one - two + start) * weights(c, q[h + 1], k[h + 1])
        y = both @ torch.cat([v[h], v[h + 1]], 1)
        out.append(y / (y.square().mean(1, keepdim=True) + 1e-5).sqrt() * (1 - start))
    return out


def window(c, w, q, k):
    """Centres and widths (T, H)."""
    n = count(q[0])[:, None] + 1
    hidden = linear(w, "attn.local_hidden", torch.cat(q, 1)).tanh()
    centre = (n - 1) * linear(w, "attn.local_centre", hidden).sigmoid()
    if c.local_window == "fixed":
        return centre, 10 + 0 * centre
    if c.local_window == "head":
        return centre, 50 * w["attn.local_z"].sigmoid() + 0.1 + 0 * centre
    if c.local_window == "layer":
        keys = torch.cat(k, 1)
        means = torch.stack([keys[: i + 1].mean(0) for i in range(len(keys))])
        hidden = linear(w, "attn.local_key_hidden", means).tanh()
    return centre, n * linear(w, "attn.local_width", hidden).sigmoid() + 0.1


def local(c, w, layer, x, q, k, v):
    centre, width = window(c, w, q, k)
    return [
        weights(c, q[h], k[h], -2 * ((count(x) - centre[:, [h]]) / width[:, [h]]) ** 2) @ v[h]
        for h in range(c.n_head)
    ]


def diff2(c, w, layer, x, q, k, v):
    odd = linear(w, "attn.second_query", x).chunk(c.n_head, 1)
    lam = linear(w, "attn.second_gate", x).sigmoid()
    return [
        (weights(c, q[h], k[h]) - lam[:, [h]] * weights(c, odd[h], k[h])) @ v[h]
        for h in range(c.n_head)
    ]


HEADS = {"sa": sa, "xsa": xsa, "diff": diff, "local": local, "diff2": diff2}


def logits(c, parameters, tokens):
    """One sequence (T,) -> (T, vocab_size)."""
    w = {name.removeprefix("transformer."): p for name, p in parameters.items()}
    x = w["wte.weight"][tokens]
    if c.n_sink:
        x = torch.cat([w["sinks"], x])
    if c.pos_emb == "learned":
        x = x + w["wpe.weight"][: len(x)]
    if c.embed_norm:
        x = layer_norm(w, "ln_e", x)
    default = range(max(1, c.n_layer // 2) if c.attn_mode == "local" else c.n_layer)
    for i in range(c.n_layer):
        own = {name.removeprefix(f"h.{i}."): p for name, p in w.items()}
        chosen = i in (default if c.attn_layers is None else c.attn_layers)
        normed = layer_norm(own, "ln_1", x)
        q, k, v = (t.chunk(c.n_head, 1) for t in linear(own, "attn.c_attn", normed).chunk(3, 1))
        heads = HEADS[c.attn_mode if chosen else "sa"](c, own, i, normed, q, k, v)
        x = x + linear(own, "attn.c_proj", torch.cat(heads, 1))
        u = linear(own, "mlp.c_fc", layer_norm(own, "ln_2", x))
        if c.gelu == "tanh":
            gate = torch.tanh(math.sqrt(2 / math.pi) * (u + 0.044715 * u**3))
        else:
            gate = torch.erf(u / math.sqrt(2))
        x = x + linear(own, "mlp.c_proj", u * (1 + gate) / 2)
    return layer_norm(w, "ln_f", x[c.n_sink :]) @ w["wte.weight"][: c.vocab_size].T
