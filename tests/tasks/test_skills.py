"""The skills, against solvers that read only the tokens before each answer."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import xsagpt
from xsagpt import train
from xsagpt.system.console import SettingError, UserError
from xsagpt.tasks import skills
from xsagpt.training.resolve import settle


def solve_recall(before):
    return dict(zip(before[:-1:2], before[1::2], strict=True))[before[-1]]


def solve_copy(before):
    return before[before.index(before[-1]) + 1]


def solve_hops(before):
    end = next(i for i, token in enumerate(before) if token < 3)
    successor = dict(zip(before[:end:2], before[1:end:2], strict=True))
    k, name = before[-2:]
    return successor[name] if k == 1 else successor[successor[name]]


@pytest.mark.parametrize("name", skills.SKILLS)
@given(seed=st.integers(0, 2**32), length=st.integers(17, 600))
def test_every_answer_follows_from_the_tokens_before_it(name, seed, length):
    tokens, answers = skills.SKILLS[name](np.random.default_rng(seed), length, 256)
    solve = globals()[f"solve_{name}"]
    assert answers.any() and tokens.min() >= 0 and tokens.max() < 256
    for place in np.flatnonzero(answers):
        assert solve(tokens[:place].tolist()) == tokens[place]


TINY = "--dataset=skill:recall --n_layer=1 --n_embd=16 --n_head=2 --block_size=32 --compile=False"
TINY += " --tokens_per_step=256 --eval_tokens=320 --warmup_iters=1 --lr_decay_iters=4"
TINY += " --learning_rate=0.05 --model_check=False --dtype=float32"


def run(folder, *flags):
    assert train.main([*TINY.split(), f"--out_dir={folder}", *flags]) == 0
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_only_answers_count_whatever_the_micro_batch_and_the_restarts(tmp_path):
    whole = run(tmp_path / "a", "--batch_size=8", "--max_iters=4")
    run(tmp_path / "b", "--batch_size=1", "--max_iters=2")
    split = run(tmp_path / "b", "--batch_size=4", "--max_iters=4")
    losses = [[row["loss"] for row in rows if "loss" in row] for rows in (whole, split)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4) and len(losses[0]) == 4

    s = settle({"dataset": "skill:recall", "block_size": 32}, look=False)
    inputs, targets = torch.from_numpy(skills.draw(s, 10, 0)).unbind(1)
    logits = xsagpt.load(tmp_path / "b").double()(inputs)[0][targets >= 0]
    answers = targets[targets >= 0]
    assert split[-1]["val_loss"] == pytest.approx(F.cross_entropy(logits, answers).item(), abs=1e-5)
    right = (logits.argmax(1) == answers).double().mean().item()
    assert right > 0 and split[-1]["val_accuracy"] == pytest.approx(right, abs=1e-6)

    with pytest.raises(UserError, match="dataset is skill:recall"):
        run(tmp_path / "b", "--batch_size=4", "--max_iters=4", "--dataset=skill:copy")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dataset": "skill:recal"}, "not one of skill:recall"),
        ({"block_size": 8}, "at least 16"),
        ({"val_datasets": ("stdlib",)}, "means nothing for a skill"),
    ],
)
def test_what_cannot_work_is_refused(given, message):
    with pytest.raises(SettingError, match=message):
        settle({"dataset": "skill:recall"} | given, look=False)
