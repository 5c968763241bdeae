"""The network in dense float64, a head at a time, sharing no code with model.py."""

import math
from types import SimpleNamespace

import torch


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def rms_norm(w, name, x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * w[f"{name}.weight"]


def norm(c, w, name, x):
    x = x if c.norm == "rms" else x - x.mean(-1, keepdim=True)
    return rms_norm(w, name, x, c.norm_eps) + w.get(f"{name}.bias", 0)


def count(x):
    return torch.arange(len(x), dtype=torch.float64)


def turned(c, x):
    """RoPE on one head (T, D), as complex multiplication."""
    if c.pos_emb != "rope":
        return x
    half = x.shape[1] // 2
    rates = torch.tensor([c.rope_base ** (-i / half) for i in range(half)], dtype=torch.float64)
    z = torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * count(x)[:, None] * rates)
    return torch.cat([z.real, z.imag], 1)


def visible(c, tokens):
    """(S, S) each: the query's own document so far; with the sinks; and within the window."""
    ends = (tokens == c.vocab_size - 1) & c.document_mask
    document = torch.cat([torch.zeros(c.n_sink), ends.cumsum(0)])
    i, j = count(document)[:, None], count(document)
    own, sink = (j <= i) & (document[:, None] == document), (j <= i) & (j < c.n_sink)
    return own, own | sink, (own & (i - j < (c.window or math.inf))) | sink


def window(L):
    """local's centres and widths (T, H)."""
    c, w, n = L.c, L.w, L.seen.sum(1, keepdim=True)
    hidden = linear(w, "attn.local_hidden", torch.cat(L.q, 1)).tanh()
    centre = (n - 1) * linear(w, "attn.local_centre", hidden).sigmoid()
    if c.local_window == "fixed":
        return centre, 10 + 0 * centre
    if c.local_window == "head":
        return centre, 50 * w["attn.local_z"].sigmoid() + 0.1 + 0 * centre
    if c.local_window == "layer":
        means = L.prefix.double() @ torch.cat(L.k, 1) / L.prefix.sum(1, keepdim=True)
        hidden = linear(w, "attn.local_key_hidden", means).tanh()
    return centre, n * linear(w, "attn.local_width", hidden).sigmoid() + 0.1


def local(L, h, s):
    centre, width = window(L)
    return s - 2 * ((L.seen.cumsum(1) - 1 - centre[:, [h]]) / width[:, [h]]) ** 2


def forget(L, h, s):
    total = L.prefix.double() @ linear(L.w, "attn.forget_gate", L.x)[:, h].sigmoid().log()
    return s + total[:, None] - total


def shaw(L, h, s):
    r = (count(s) - count(s)[:, None]).clamp(-16, 16).long() + 16
    keys = L.w["attn.distance_keys.weight"][r]
    return s + torch.einsum("id,ijd->ij", L.q[h], keys) / math.sqrt(keys.shape[2])


def alibi(L, h, s):
    slope = torch.tensor(2 ** (-8 * (h + 1) / L.c.n_head))  # rounded to float32, as the buffer is
    assert torch.isclose(slope.double(), L.w["attn.slopes"][h])
    return s - L.w["attn.slopes"][h] * (count(s)[:, None] - count(s))


LOGITS = {"local": local, "forget": forget, "shaw": shaw, "alibi": alibi}
LOGITS["softcap"] = lambda L, h, s: 30 * (s / 30).tanh()


def placed(L, x):
    """A head's queries or keys, told their positions."""
    half = x.shape[1] // 2
    if "mla" in L.parts:
        return torch.cat([x[:, :half], turned(L.c, x[:, half:])], 1)
    if "half_rope" in L.parts:
        fast = torch.arange(2 * half) % half < half // 2
        return torch.where(fast, turned(L.c, x), x)
    return turned(L.c, x)


def weights(L, h, q=None):
    """Head h's map (S, S)."""
    q = L.q[h] if q is None else q
    s, seen = placed(L, q) @ placed(L, L.k[h]).T / math.sqrt(q.shape[1]), L.seen
    for part in L.parts:
        s = LOGITS[part](L, h, s) if part in LOGITS else s
    if "neighbours" in L.parts:
        back = count(s)[:, None] - count(s)
        seen = seen & ((back < 8) | (count(s) < L.c.n_sink)) & (back != 0)
    if "sigmoid" in L.parts:
        return seen / (1 + L.c.block_size * (-s.clamp_min(-300)).exp())
    extra = L.w["attn.sink_logit"][h] if "sink_logit" in L.parts else s.new_tensor(-1e200)
    return torch.cat([s.masked_fill(~seen, -math.inf), extra.expand(len(s), 1)], 1).softmax(1)[
        :, :-1
    ]


def diff(L):
    start = 0.8 - 0.6 * math.exp(-0.3 * L.layer)
    one, two = (torch.dot(L.w[f"attn.lambda_q{i}"], L.w[f"attn.lambda_k{i}"]).exp() for i in (1, 2))
    for h in range(0, L.c.n_head, 2):
        own = torch.cat([L.v[h], L.v[h + 1]], 1)
        y = (weights(L, h) - (one - two + start) * weights(L, h + 1)) @ own
        yield y / (y.square().mean(1, keepdim=True) + 1e-5).sqrt() * (1 - start), own


def diff2(L):
    lam = linear(L.w, "attn.second_gate", L.x).sigmoid()
    for h, odd in enumerate(linear(L.w, "attn.second_query", L.x).chunk(L.c.n_head, 1)):
        odd = rms_norm(L.w, "attn.q_norm", odd, L.c.norm_eps) if L.c.qk_norm else odd
        yield (weights(L, h) - lam[:, [h]] * weights(L, h, odd)) @ L.v[h], L.v[h]


def xsa(L, h, y, own):
    gate = L.w["attn.xsa_alpha"][h].tanh() if L.c.xsa_gate else 1
    share = torch.einsum("td,td->t", y, own) / own.square().sum(1).clamp_min(1e-12)
    return y - gate * share[:, None] * own


def delta(L):
    """Token by token."""
    c, w = L.c, L.w
    beta = linear(w, "attn.to_beta", L.x).sigmoid()
    step = (1 + (linear(w, "attn.to_step", L.x) + w["attn.step_bias"]).exp()).log()
    kept = (-w["attn.log_rate"].exp() * step).exp()
    q, k = (
        t / (t.square().sum(2, keepdim=True) + 1e-6).sqrt() for t in map(torch.stack, (L.q, L.k))
    )
    v, D, out = torch.stack(L.v), q.shape[2], []
    for t in range(len(L.x)):
        if L.own[t].sum() == 1:  # a document begins
            S = q.new_zeros(c.n_head, D, D)
        S = kept[t, :, None, None] * S
        u = beta[t, :, None] * (v[:, t] - torch.einsum("hkv,hk->hv", S, k[:, t]))
        S = S + torch.einsum("hk,hv->hkv", k[:, t], u)
        out.append(torch.einsum("hkv,hk->hv", S, q[:, t]) / math.sqrt(D))
    y = rms_norm(w, "attn.head_norm", torch.stack(out), c.norm_eps).flatten(1)
    return linear(w, "attn.c_proj", y * silu(linear(w, "attn.to_gate", L.x)))


def silu(x):
    return x / (1 + (-x).exp())


def from_before(own, x, steps):
    """x (heads, S, D) from so many tokens back in the same document."""
    back = count(own)[:, None] - count(own)
    return (own & (back == steps)).double() @ x


def convolved(own, x, taps):
    return sum(tap[:, None] * from_before(own, x, n) for n, tap in enumerate(taps))


def latent_heads(c, w, x, own):
    H = c.n_head
    q = torch.stack(linear(w, "attn.to_queries", x).chunk(H, 1))
    latent = rms_norm(w, "attn.latent_norm", linear(w, "attn.to_latent", x), c.norm_eps)
    both, half = torch.stack(linear(w, "attn.from_latent", latent).chunk(H, 1)), q.shape[2] // 2
    k = from_before(own, both[:, :, :half], int(c.key_shift))
    shared = linear(w, "attn.to_shared_key", x).repeat(H, 1, 1)
    return q, torch.cat([k, shared], 2), both[:, :, half:]


WHOLE = {"diff": diff, "diff2": diff2}
OUTPUTS = {"xsa": xsa}
OUTPUTS["gate"] = lambda L, h, y, own: y * linear(L.w, "attn.output_gate", L.x)[:, [h]].sigmoid()
KNOWN = {"sa", "sink_logit", "sigmoid", "value_conv", "neighbours", "shared_keys"}
KNOWN |= {"conv", "mla", "delta", "temperature", "half_rope"}
KNOWN |= {*LOGITS, *WHOLE, *OUTPUTS}


def layer_inputs(c, w, layer, x, tokens, earlier):
    """All that one layer's formulas need. `earlier` collects the first layer's keys and values."""
    default = {"local": range(max(1, c.n_layer // 2)), "neighbours": range(0, c.n_layer, 2)}
    default["delta"] = set(range(c.n_layer)) - set(range(3, c.n_layer, 4))
    parts = [
        part
        for part in c.attn_mode.split("+")
        if layer in (default.get(part, [layer]) if c.attn_layers is None else c.attn_layers)
    ]
    own, prefix, seen = visible(c, tokens)
    H, G = c.n_head, c.n_kv_head or c.n_head
    if "mla" in parts:
        q, k, v = latent_heads(c, w, x, own)
    else:
        heads = torch.stack(linear(w, "attn.c_attn", x).chunk(H + 2 * G, 1))
        if "delta" in parts:
            heads = silu(convolved(own, heads, w["attn.taps"]))
        q, k, v = heads.split([H, G, G])
    for part in parts:
        if part == "conv":
            named = {"q": q, "k": k, "v": v}
            q, k, v = (t + convolved(own, t, w[f"attn.{n}_taps"]) for n, t in named.items())
        if part == "value_conv":
            v = v + convolved(own, v, w["attn.taps"])
        if part == "shared_keys":
            k = k + earlier.setdefault("k", k)
    if c.key_shift and not {"mla", "delta"} & set(parts):
        quarters = zip(k.chunk(4, 2), (0, 1, 0, 1), strict=True)
        k = torch.cat([from_before(own, quarter, steps) for quarter, steps in quarters], 2)
    if c.qk_norm and "delta" not in parts:
        q, k = rms_norm(w, "attn.q_norm", q, c.norm_eps), rms_norm(w, "attn.k_norm", k, c.norm_eps)
    if "temperature" in parts:
        q = q * w["attn.log_sharpness"].exp()[:, None, None]
    if c.value_residual and layer:
        v = (1 - w["attn.first_value_share"]) * v + w["attn.first_value_share"] * earlier["v"]
    earlier.setdefault("v", v)
    k, v = ([t[h // (H // G)] for h in range(H)] for t in (k, v))
    masks = {"own": own, "prefix": prefix, "seen": seen}
    return SimpleNamespace(c=c, w=w, layer=layer, parts=parts, x=x, q=list(q), k=k, v=v, **masks)


def attention(L):
    if "delta" in L.parts:
        return delta(L)
    heads = ((weights(L, h) @ L.v[h], L.v[h]) for h in range(L.c.n_head))
    heads = next((WHOLE[part](L) for part in L.parts if part in WHOLE), heads)
    out = []
    for h, (y, own) in enumerate(heads):
        for part in L.parts:
            y = OUTPUTS[part](L, h, y, own) if part in OUTPUTS else y
        out.append(y)
    return linear(L.w, "attn.c_proj", torch.cat(out, 1))


def mlp(c, w, x):
    u = linear(w, "mlp.c_fc", x)
    if c.mlp == "swiglu":
        gate = linear(w, "mlp.c_gate", x)
        u = u * gate / (1 + (-gate).exp())
    elif c.mlp == "relu2":
        u = u.clamp_min(0) ** 2
    elif c.gelu == "tanh":
        u = u * (1 + torch.tanh(math.sqrt(2 / math.pi) * (u + 0.044715 * u**3))) / 2
    else:
        u = u * (1 + torch.erf(u / math.sqrt(2))) / 2
    return linear(w, "mlp.c_proj", u)


def bigrams(c, table, tokens):
    ids = [0] * c.n_sink + [token + 1 for token in tokens.tolist()]
    before = [0, *ids[:-1]]
    if c.document_mask:
        before = [0 if now == c.vocab_size else b for b, now in zip(before, ids, strict=True)]
    return table[[(1_000_003 * b + now) % len(table) for b, now in zip(before, ids, strict=True)]]


def logits(c, parameters, tokens, layers=None):
    """One sequence (T,) -> (T, vocab_size). Each layer's inputs are appended to `layers`."""
    w = {name.removeprefix("transformer."): p for name, p in parameters.items()}
    x, earlier = w["wte.weight"][tokens], {}
    if c.n_sink:
        x = torch.cat([w["sinks"], x])
    if c.pos_emb == "learned":
        x = x + w["wpe.weight"][: len(x)]
    if c.embed_norm:
        x = norm(c, w, "ln_e", x)
    for i in range(c.n_layer):
        if c.bigram_rows:
            x = x + w["bigram_shares"][i] * bigrams(c, w["bigrams.weight"], tokens)
        own = {name.removeprefix(f"h.{i}."): p for name, p in w.items()}
        L = layer_inputs(c, own, i, norm(c, own, "ln_1", x), tokens, earlier)
        if layers is not None:
            layers.append(L)
        x = x + attention(L)
        x = x + mlp(c, own, norm(c, own, "ln_2", x))
    head = w["wte.weight" if c.tie_head else "lm_head.weight"][: c.vocab_size]
    z = norm(c, w, "ln_f", x[c.n_sink :]) @ head.T
    return c.logit_cap * (z / c.logit_cap).tanh() if c.logit_cap else z
