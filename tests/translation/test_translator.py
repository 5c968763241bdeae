"""The encoder-decoder's mathematics, and its search."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.models import WITH_EXAMPLES, examples  # noqa: F401
from xsagpt.checks.check import Unsound, check_model
from xsagpt.model import ATTENTION, Attention
from xsagpt.translation.batches import pack
from xsagpt.translation.model import END, PAD, START, Translator, TranslatorConfig
from xsagpt.translation.search import beam_search
from xsagpt.translation.task import Translation

SHAPE = {"n_layer": 2, "n_head": 4, "n_embd": 24, "head_dim": 8, "block_size": 40}
SHAPE |= {"vocab_size": 30, "languages": ("en", "de")}
FOR_TEXT = ("window", "document_mask", "bigram_rows")
VARIANTS = {
    name: {key: value for key, value in settings.items() if key not in FOR_TEXT}
    for name, settings in WITH_EXAMPLES.items()
    if set(settings["attn_mode"].split("+")) <= reference.KNOWN  # those that have a formula
}
IN_ENCODER = [name for name in VARIANTS if name not in ("forget", "neighbours", "delta", "mla")]
IN_CROSS = ["sa", "diff", "diff2", "gate", "sink_logit", "local", "local-layer", "local-head"]


def lively(**settings):
    model = Translator(TranslatorConfig(**SHAPE | settings), seed=0).double()
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for p in model.parameters():
            p += 0.2 * torch.randn(p.shape, generator=generator)
    return model.eval()


def words(length, seed=0):
    return torch.randint(END + 1, 30, (length,), generator=torch.Generator().manual_seed(seed))


def padded(*rows):
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=PAD)


def expected_logits(model, source, target):
    """One pair, from the formulas in tests/reference.py, with every source key seen."""
    c = model.config
    w = {name.removeprefix("transformer."): p for name, p in model.state_dict().items()}

    def at(place, **changes):
        mode = {} if place == c.attn_place else {"attn_mode": "sa", "xsa_gate": False}
        return SimpleNamespace(**vars(c) | mode | changes)

    def embedded(tokens):
        positions = w["wpe.weight"][: len(tokens)] if c.pos_emb == "learned" else 0
        return reference.norm(c, w, "ln_e", w["wte.weight"][tokens] + positions)

    def block(i):
        return {name.removeprefix(f"h.{i}."): p for name, p in w.items()}

    x, earlier = embedded(source), {}
    for i in range(c.n_layer):
        normed = reference.norm(c, block(i), "ln_1", x)
        L = reference.layer_inputs(at("encoder"), block(i), i, normed, source, earlier)
        L.seen = L.prefix = torch.ones(len(x), len(x), dtype=torch.bool)
        x = x + reference.attention(L)
        x = x + reference.mlp(c, block(i), reference.norm(c, block(i), "ln_2", x))
    memory = reference.norm(c, w, "ln_source", x)

    x, earlier, cross = embedded(target), {}, at("cross", pos_emb="none", value_residual=False)
    for i in range(c.n_layer):
        own = block(c.n_layer + i)
        normed = reference.norm(c, own, "ln_1", x)
        L = reference.layer_inputs(at("decoder"), own, i, normed, target, earlier)
        x = x + reference.attention(L)
        theirs = {k.replace("cross.", "attn."): p for k, p in own.items() if k.startswith("cross.")}
        normed = reference.norm(c, own, "ln_cross", x)
        L = reference.layer_inputs(cross, theirs, i, normed, target, {})
        keys = reference.layer_inputs(cross, theirs, i, memory, source, {})
        L.k, L.v = keys.k, keys.v
        L.seen = L.prefix = torch.ones(len(x), len(memory), dtype=torch.bool)
        x = x + reference.attention(L)
        x = x + reference.mlp(c, own, reference.norm(c, own, "ln_2", x))
    head = w["wte.weight" if c.tie_head else "lm_head.weight"][: c.vocab_size]
    z = reference.norm(c, w, "ln_f", x) @ head.T
    return c.logit_cap * (z / c.logit_cap).tanh() if c.logit_cap else z


CASES = [("encoder", name) for name in IN_ENCODER] + [("cross", name) for name in IN_CROSS]
CASES += [("decoder", name) for name in ("xsa", "local-layer", "forget", "shaw", "backbone")]


@pytest.mark.parametrize(("place", "name"), CASES)
@torch.no_grad()
def test_a_padded_batch_equals_the_float64_formulas_pair_by_pair(place, name):
    model = lively(attn_place=place, **VARIANTS[name])
    sources, targets = [words(21), words(5, 1)], [words(6, 2), words(23, 3)]
    logits = model.logits(model.decode(padded(*targets), model.encode(padded(*sources))))
    for found, source, target in zip(logits, sources, targets, strict=True):
        expected = expected_logits(model, source, target)
        torch.testing.assert_close(found[: len(target)], expected, rtol=0, atol=1e-9)
    assert check_model(model.config) == []


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=5))
def test_the_loss_is_the_mean_over_tokens_however_a_batch_is_split(lengths):
    model = lively(attn_mode="local", pos_emb="learned", label_smoothing=0.1)
    pairs = [(words(a, a).tolist(), words(b, b + 20).tolist()) for a, b in lengths]
    plain, uniform = [], []
    for source, target in pairs:
        logits = expected_logits(
            model, torch.tensor([*source, END]), torch.tensor([START, *target])
        )
        log_p = logits.log_softmax(1)
        plain += [-log_p[i, word] for i, word in enumerate([*target, END])]
        uniform += list(-log_p.mean(1))
    plain, uniform = sum(plain) / len(plain), sum(uniform) / len(plain)
    for shares, training in itertools.product((1, 3, 8), (False, True)):
        inputs, targets = (
            torch.from_numpy(array.astype("int64"))
            for array in Translation.inputs_and_targets(pack(pairs, shares))
        )
        total = sum(
            model.train(training)(own_inputs, own_targets)[1] * (own_targets >= 0).sum()
            for own_inputs, own_targets in zip(
                inputs.chunk(shares), targets.chunk(shares), strict=True
            )
        )
        expected = 0.9 * plain + 0.1 * uniform if training else plain
        assert (total / (targets >= 0).sum()).item() == pytest.approx(expected.item(), abs=1e-9)


@torch.no_grad()
def test_the_decoder_is_causal_and_the_encoder_is_not():
    model, source, target = lively(attn_mode="local"), words(8)[None], words(9, 1)[None]
    other_end = torch.cat([source[:, :-1], 32 - source[:, -1:]], dim=1)
    first = [model.encode(tokens)["source"][0, 0] for tokens in (source, other_end)]
    assert (first[0] - first[1]).abs().max() > 1e-4
    later = torch.cat([target[:, :4], 32 - target[:, 4:]], dim=1)
    a, b = (model.decode(tokens, model.encode(source)) for tokens in (target, later))
    assert a[:, :4].equal(b[:, :4])
    assert not a[:, 4].equal(b[:, 4])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attn_mode": "gate+forget"}, "forget cannot have attn_place=encoder"),
        ({"attn_mode": "xsa", "attn_place": "cross"}, "no value of its own"),
        ({"attn_mode": "shaw", "attn_place": "cross"}, "no distance"),
        ({"attn_mode": "delta"}, "reads in one direction only"),
        ({"attn_mode": "mla"}, "no ordinary keys"),
        ({"n_sink": 1}, "n_sink=1 is not available"),
    ],
)
def test_what_means_nothing_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        lively(**settings)


class OwnCausal(Attention):
    def attend(self, q, k, v, inputs):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class MeanOfValues(Attention):
    def change_output(self, y, own, inputs):
        return y + own.mean(2, keepdim=True)


class MeanOfBatch(Attention):
    def change_output(self, y, own, inputs):
        return y + y.mean(0)


@pytest.mark.parametrize(
    ("variant", "place", "message"),
    [
        (OwnCausal, "encoder", "without Attention.softmax"),
        (type("Fading", (ATTENTION["forget"],), {}), "encoder", "needs a causal mask"),
        (MeanOfValues, "encoder", "padding"),
        (MeanOfValues, "decoder", "later target tokens"),
        (MeanOfBatch, "cross", "other pairs"),
        (type("Distances", (ATTENTION["shaw"],), {}), "cross", "from the cache"),
    ],
)
def test_the_check_refuses_a_users_variant_where_it_is_unsound(
    variant, place, message, monkeypatch
):
    monkeypatch.setitem(ATTENTION, "mine", variant)
    with pytest.raises(Unsound, match=message):
        check_model(TranslatorConfig(**SHAPE, attn_mode="mine", attn_place=place))


@pytest.mark.parametrize("place", ["encoder", "decoder", "cross"])
@torch.no_grad()
def test_a_beam_of_one_is_greedy_and_batch_mates_change_no_translation(place):
    model = lively(attn_mode="local", local_window="layer", attn_place=place, tie_head=False)
    sources = [words(n, n) for n in (2, 9, 5)]
    greedy = []
    for source in sources:
        target = [START]
        while len(target) < 2 * len(source) + 10:
            logits = expected_logits(model, source, torch.tensor(target))[-1]
            if (word := END + int(logits[END:].argmax())) == END:
                break
            target.append(word)
        greedy.append(target[1:])
    assert any(greedy)
    assert beam_search(model, padded(*sources), 1, 1.0) == greedy
    alone = [beam_search(model, source[None], 4, 1.0)[0] for source in sources]
    assert beam_search(model, padded(*sources), 4, 1.0) == alone != greedy


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@torch.no_grad()
def test_a_beam_that_holds_every_sentence_finds_the_best(penalty):
    model = lively(vocab_size=6, block_size=4, attn_mode="forget", attn_place="decoder")
    for source in torch.tensor([[3, 4, END], [5, 5, END], [4, 3, END]]):
        best = -math.inf, []
        for target in (t for n in range(4) for t in itertools.product((3, 4, 5), repeat=n)):
            log_p = expected_logits(model, source, torch.tensor([START, *target])).log_softmax(1)
            total = sum(log_p[i, word] for i, word in enumerate([*target, END]))
            best = max(best, (total / (len(target) + 1) ** penalty, list(target)))
        assert beam_search(model, source[None], 64, penalty) == [best[1]]
