"""Every command, from its flags to its files."""

from pathlib import Path

import numpy as np
import pytest

from tests import runs
from tests.evals import read, write_rows
from tests.runs import train
from tests.sweeps import in_process, run_sweep  # noqa: F401
from xsagpt.eval import manyshot, needles, outliers, positions, similarity, tasks
from xsagpt.model import ATTENTION, Attention
from xsagpt.system.console import UserError

modes = pytest.mark.parametrize("mode", ATTENTION)


@pytest.mark.slow
def test_one_clear_message(monkeypatch):
    train()
    with pytest.raises(UserError, match="no task piqaa. Did you mean piqa"):
        tasks.main(["out", "--tasks=piqaa"])
    with pytest.raises(UserError, match="17 is beyond the block_size=16"):
        similarity.main(["out", "--length=17"])
    with pytest.raises(UserError, match="take a length of"):
        needles.main(["out"])
    with pytest.raises(UserError, match="cache holds no model"):
        outliers.main(["cache"])
    with pytest.raises(UserError, match="cannot be written"):
        outliers.main(["out", "--json=corpus.jsonl/a"])
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"xsagpt\[eval\]"):
        tasks.main(["out"])


@modes
@pytest.mark.slow
def test_every_measurement_runs_on_every_mode(mode):
    train(attn_mode=mode, block_size=128, batch_size=1, n_sink=1, max_iters=2, eval_tokens=128)
    for split in ("train", "test"):
        write_rows(f"icl/{split}.jsonl.gz", [{"text": c * 2, "label_text": c} for c in "abab"])
    commands = {
        similarity: [],
        outliers: [],
        positions: ["--dataset=corpus.jsonl"],
        needles: ["--needles=2", "--asked=1"],
        manyshot: ["--data=icl", "--orders=2"],
    }
    found, has_softmax = {}, issubclass(ATTENTION[mode], Attention)
    if not has_softmax:
        with pytest.raises(UserError, match="is not softmax attention"):
            similarity.main(["out", *commands.pop(similarity)])
    for script, options in commands.items():
        script.main(["out", *options, "--samples=2", "--json=a.json"])
        found[script] = read("a.json")
    assert len(list(Path("out/eval").glob("*.png"))) == 3 + has_softmax
    if has_softmax:
        assert ("lambda" in found[similarity]["out"]) == ("diff" in mode)
        assert found[outliers]["out"]["attention logits"]["top 100"] > 0
    else:
        assert not found[outliers]["out"]["attention logits"]
    assert sum(found[positions]["out"]) / 128 == pytest.approx(
        runs.column("out", "val_loss")[-1], abs=0.1
    )
    for cell in found[needles]["out"]:  # two steps teach no retrieval
        assert cell["right by context"] == [0, 0]
        assert cell["right"] == 0
        assert bool(cell["attention on answer"] or cell["on filler"]) == has_softmax
    assert found[manyshot]["models"]["out"]["shots"] == [1, 2, 4]


def test_a_sweep_is_measured_by_arm(in_process, capsys):
    assert run_sweep({"attn_mode": ["sa", "xsa"], "seed": [1, 2]}, max_iters=1) == 0
    capsys.readouterr()
    similarity.main(["out", "--samples=2", "--json=a.json"])
    found = read("a.json")
    a, b = (np.mean(found[f"attn_mode=sa,seed={seed}"]["cos_v_v"]["0"]) for seed in (1, 2))
    row = f"| attn_mode=sa | 0 | {(a + b) / 2:.3f} ± {12.7062 * abs(a - b) / 2:.3f} |"
    assert row in " ".join(capsys.readouterr().out.split())
