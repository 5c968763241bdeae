"""The validation loss, and --eval_only."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import xsagpt
from tests import reference, runs
from tests.launches import train_without
from tests.runs import column, train
from xsagpt.configurator import Settings
from xsagpt.model import GPT
from xsagpt.parallel.world import World
from xsagpt.system.console import UserError
from xsagpt.training import scoring


def test_eval_only_needs_weights():
    with pytest.raises(UserError, match="out_dir=mistyped holds no checkpoint"):
        train("mistyped", eval_only=True)
    assert not Path("mistyped").exists()


@pytest.mark.parametrize("where", [{}, {"out_dir": "other", "init_from": "out"}])
@pytest.mark.parametrize("count", [{}, {"eval_iters": 3}])
def test_eval_only_scores_the_runs_own_tokens_at_any_batch_size(where, count, capsys):
    train_without("eval_tokens", eval_iters=3)
    train_without("eval_tokens", eval_only=True, batch_size=1, **where, **count)
    said = capsys.readouterr().out
    assert "scored on 96 held-out tokens" in said
    assert float(said.split()[-1]) == pytest.approx(column("out", "val_loss")[-1])


def test_a_term_in_the_training_loss_stays_out_of_the_validation_loss(monkeypatch):
    plain, forward = train("plain"), GPT.forward

    def with_a_term(self, idx, targets=None, cache=None):
        logits, loss = forward(self, idx, targets, cache)
        return logits, loss if loss is None else loss + 1

    monkeypatch.setattr(GPT, "forward", with_a_term)
    run = train(model_check=False)
    assert column(run, "loss") == pytest.approx([loss + 1 for loss in column(plain, "loss")])
    assert column(run, "val_loss") == column(plain, "val_loss")


def test_the_validation_loss_in_pieces_is_the_float64_one(monkeypatch):
    monkeypatch.setattr(scoring, "head_rows", lambda *_: 24)  # so three rows of the five at a time
    monkeypatch.setattr(scoring, "WIDE_TOKENS", 7)
    s = Settings(**runs.TINY | {"batch_size": 8})
    model, tokens = xsagpt.load(train()), runs.stream(1)[0].tokens[:5]
    found = scoring.evaluate(model, tokens, s, World(torch.device("cpu"), torch.float32))
    weights, rows = dict(model.double().named_parameters()), torch.tensor(tokens.astype(int))
    logits = torch.cat([reference.logits(model.config, weights, row[:-1]) for row in rows])
    assert found == pytest.approx(F.cross_entropy(logits, rows[:, 1:].flatten()).item(), rel=1e-6)
