"""The head's loss follows any edit to the head or to the loss."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.models import lively, tokens
from xsagpt.model import GPT
from xsagpt.net import loss as head

HEADS = {
    "unchanged": lambda self, x: self.lm_head(x)[..., :70],
    "a cap that hardly bites": lambda self, x: 1e3 * (self.lm_head(x)[..., :70] / 1e3).tanh(),
    "scaled in place": lambda self, x: self.lm_head(x)[..., :70].mul_(0.5),
    "a scaled input": lambda self, x: self.lm_head(2 * x)[..., :70],
    "ids by a tensor": lambda self, x: self.lm_head(x)[..., torch.arange(70).flip(0)],
    "other ids": lambda self, x: self.lm_head(x)[..., 1:71],
    "another weight": lambda self, x: self.lm_head(x)[..., :70] * self.sinks.sum().sigmoid(),
    "a bias": lambda self, x: F.linear(x, self.lm_head.weight, self.lm_head.weight[:, 0])[..., :70],
}


@pytest.mark.parametrize("name", HEADS)
def test_the_loss_follows_an_edited_head_and_skips_negative_targets(name, monkeypatch):
    monkeypatch.setattr(GPT, "logits", HEADS[name])
    monkeypatch.setattr(head, "head_rows", lambda *_: 7)
    model, idx, targets = lively(n_sink=1), tokens(2, 20), tokens(2, 20, seed=3)
    targets[0, :4] = -100
    expected = F.cross_entropy(model(idx)[0].flatten(0, 1), targets.flatten())
    loss = model(idx, targets)[1]
    grads = (torch.autograd.grad(x, list(model.parameters())) for x in (loss, expected))
    assert_close(*grads, rtol=1e-9, atol=1e-12)
    with torch.no_grad():
        assert_close([loss, model(idx, targets)[1]], [expected] * 2, rtol=1e-12, atol=0)
    assert (head.HEADS[model].buffer.numel() > 0) == (name == "unchanged")


def plain_loss(logits, targets, **options):
    return F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum", **options)


LOSSES = {
    "unchanged": GPT.summed_loss,
    "z-loss": lambda _, z, t: plain_loss(z, t) + 1e-4 * z.logsumexp(-1)[t >= 0].square().sum(),
    "smoothed": lambda _, z, t: plain_loss(z, t, label_smoothing=1e-3),
    "halved in place": lambda _, z, t: plain_loss(z, t).mul_(0.5),
    "a learned temperature": lambda self, z, t: plain_loss(z * self.sinks.sum().sigmoid(), t),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_models_own_loss_is_for_training_alone_and_may_be_taken_twice(name, monkeypatch):
    monkeypatch.setattr(GPT, "summed_loss", LOSSES[name])
    monkeypatch.setattr(head, "head_rows", lambda *_: 7)
    model, idx, (targets, others) = lively(n_sink=1).train(), tokens(2, 20), tokens(2, 2, 20)
    targets[0, :4] = -1
    hidden = model.hidden(idx)
    logits, weights = model.logits(hidden).flatten(0, 1), list(model.parameters())
    loss = sum(head.head_loss(model, hidden, t) for t in (targets, others))
    expected = sum(
        LOSSES[name](model, logits, t.flatten()) / (t >= 0).sum() for t in (targets, others)
    )
    found = [[x, *torch.autograd.grad(x, weights, retain_graph=True)] for x in (loss, expected)]
    assert_close(*found, rtol=1e-9, atol=1e-12)
    assert (head.HEADS[model].buffer.numel() > 0) == (name == "unchanged")
    assert_close(model.eval()(idx, targets)[1], plain_loss(logits, targets.flatten()) / 36)
