"""An idea in a file of its own, with its options."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xsagpt
from tests import runs
from tests.models import OF_ATTENTION, lively, tokens
from tests.runs import column, snapshot, train
from tests.sweeps import comparisons, in_process, no_plots, run_sweep  # noqa: F401
from xsagpt import sample
from xsagpt import train as trainer
from xsagpt.configurator import Settings
from xsagpt.eval import similarity
from xsagpt.model import ATTENTION, GPT, Attention, GPTConfig, Mixer
from xsagpt.system.console import SettingError, UserError
from xsagpt.training import work
from xsagpt.training.groups import kinds_of
from xsagpt.verdict import protocol
from xsagpt.verdict.options import read_command
from xsagpt.weights import export

ALIBI = OF_ATTENTION.split("```python\n")[1].split("```")[0]
SECOND = "\n\nclass Other(Attention):\n    flattest: Option[int] = 1\n"
SHAPE = {"n_layer": 4, "n_head": 4, "n_embd": 64, "block_size": 256, "vocab_size": 100}


@pytest.fixture(autouse=True)
def alibi(isolated):
    Path("alibi.py").write_text(ALIBI)


def settings_of(run):
    return json.loads(Path(run, "config.json").read_text())["settings"]


def test_a_file_trains_as_its_class_does_and_takes_its_option():
    a = train("a", attn_mode="alibi.py+gate", flattest=2)
    assert settings_of(a)["options"] == {"flattest": 2.0}
    assert column(a, "loss") != column(train("b", attn_mode="alibi.py:Alibi+gate"), "loss")
    copies = {path.read_text() for path in a.glob("code/idea_*.py")}
    assert copies == {ALIBI, (runs.ROOT / "ideas/gate.py").read_text()}
    assert xsagpt.load(a).transformer.h[0].attn.slopes.tolist() == [0.5, 0.25]
    with pytest.raises(UserError, match="another experiment: options"):
        train("a", attn_mode="alibi.py+gate", flattest=3)
    train("b", attn_mode="./alibi.py:Alibi+gate", flattest=8, max_iters=7)  # the same, respelled


def test_a_run_finds_its_idea_from_another_folder(monkeypatch):
    run = train(attn_mode="alibi.py", max_iters=1).absolute()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("alibi.py").write_text("class A: ...\nraise SystemExit('another file of that name')")
    sample.main([str(run), "--max_new_tokens=3"])
    assert type(xsagpt.load(run).transformer.h[0].attn).__name__ == "Alibi"


def test_no_file_in_a_runs_folder_is_run_unasked():
    run = train(attn_mode="alibi.py", max_iters=1)
    Path("alibi.py").unlink()
    with pytest.raises(UserError, match="cannot read .*alibi.py.*XSAGPT_CODE=out "):
        sample.main(["out"])
    Path("out/inside.py").write_text("class A: ...\nraise SystemExit('it ran')")
    record = (run / "config.json").read_text()
    (run / "config.json").write_text(record.replace('"alibi.py"', '"out/inside.py"'))
    with pytest.raises(UserError, match="out/inside.py lies inside"):
        sample.main(["out"])


@pytest.mark.parametrize(
    ("text", "mode", "message"),
    [
        ("", "lost.py", "cannot read .*lost.py: No such file"),
        ("", "mine", "not one of.*Did you mean mine.py"),
        ("x = 1\nclass A(:\n", "mine.py", "mine.py, line 2: SyntaxError"),
        ("class A(Attention): ...", "mine.py", "mine.py, line 1: NameError.*Attention"),
        ("x = 1", "mine.py", "mine.py holds no idea"),
        ("class A: ...\nraise SystemExit(0)", "mine.py", "line 2: SystemExit"),
        (ALIBI + SECOND, "mine.py", "several ideas. Name one of mine.py:Alibi, mine.py:Other"),
        (ALIBI, "mine.py:Nope", "no idea called Nope"),
        (ALIBI + SECOND, "mine.py:Other+alibi.py", "both have an option `flattest`"),
        (ALIBI.replace("flattest", "beta1"), "mine.py", "option `beta1`, but a setting"),
        (ALIBI.replace(" = 8.0", ""), "mine.py", "flattest of Alibi needs a default"),
        ("", "alibi.py+./alibi.py", "both have an option"),
        ("from model import Mixer\nclass A(Mixer): ...", "mine.py", "must define `mix_tokens"),
        ("", "delta+gate", "delta has no hook `change_output`, which gate uses"),
        ("", "conv+mla", "mla has no hook `change_qkv`, which conv uses"),
    ],
)
def test_a_faulty_idea_is_named_before_any_work(text, mode, message):
    Path("mine.py").write_text(text)
    with pytest.raises(SettingError, match=message):
        train(attn_mode=mode)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"attn_mode": "alibi.py", "flatest": 1},
            "flatest is not a setting. Did you mean flattest",
        ),
        ({"attn_mode": "alibi.py", "flattest": "x"}, "flattest=x is not a finite number"),
        ({"farthest": 3}, "It is an option of shaw, which is not in use"),
        ({"attn_mode": "delta", "window": 4}, "delta cannot follow window"),
        ({"attn_mode": "mla", "n_kv_head": 1}, "leave out n_kv_head"),
    ],
)
def test_a_setting_that_the_idea_cannot_take_is_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        train(**settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_as_people_save_and_name_it(encoding):
    Path("c++ ideas").mkdir()
    text = "from __future__ import annotations\n" + ALIBI.replace("xsagpt.model", "model")
    Path("c++ ideas/my idea é.py").write_text(text, encoding, newline="\r\n")
    odd = lively(attn_mode="gate+c++ ideas/my idea é.py", options={"flattest": 3.0})
    plain = lively(attn_mode="gate+alibi.py", options={"flattest": 3.0})
    assert odd(tokens(1, 9))[0].equal(plain(tokens(1, 9))[0])


@given(
    st.lists(
        st.sampled_from(["xsa", "gate", "a.py", "d/b.py:B", "/e+f/c.py", "c++/g.py"]), min_size=1
    )
)
def test_a_stack_splits_into_what_was_joined(parts):
    assert ATTENTION.split("+".join(parts)) == parts


def test_help_lists_an_ideas_options(capsys):
    with pytest.raises(SystemExit):
        trainer.main(["--attn_mode=alibi.py", "--help=all"])
    said = " ".join(capsys.readouterr().out.split())
    assert "--flattest=8.0 alibi.py: the last head's slope" in said and "--farthest=16 shaw" in said


def test_an_option_is_an_axis_and_goes_to_the_arms_that_have_it(in_process):
    assert run_sweep({"attn_mode": ["sa", "alibi.py"], "flattest": [1, 2]}, max_iters=1) == 0
    found = {run.name: settings_of(run)["options"] for run in Path("out").glob("attn_mode*")}
    assert found["attn_mode=alibi.py,flattest=2,seed=1337"] == {"flattest": 2.0}
    assert found["attn_mode=sa,flattest=2,seed=1337"] == {}
    with pytest.raises(SettingError, match="flattest is not a setting"):
        run_sweep({"attn_mode": ["sa", "xsa"]}, flattest=2)


def test_a_verdicts_baseline_is_shared_whatever_the_option():
    def planned(*flags):
        return protocol.plans(read_command(["alibi.py", *flags]))[-1]

    plain, steeper = planned(), planned("--flattest", "2")
    assert plain.cells[0].folder == steeper.cells[0].folder
    assert plain.cells[1].folder != steeper.cells[1].folder
    assert steeper.cells[1].settings.options == {"flattest": 2.0}


def test_editing_one_idea_retrains_it_alone(in_process):
    grid = {"attn_mode": ["sa", "gate", "alibi.py"]}
    run_sweep(grid, max_iters=1)
    Path("alibi.py").write_text('"""Why."""\n' + ALIBI.replace("# the last", "# The last"))
    before = snapshot("out")
    assert run_sweep(grid, max_iters=1) == 0 and snapshot("out") == before
    Path("alibi.py").write_text(ALIBI + "    init_std = {}\n")  # which no small copy can see
    assert comparisons()[1]["verdict"] == "no verdict: alibi.py is stale"
    assert run_sweep(grid, max_iters=1) == 0
    assert [run.name for run in Path("out/stale/1").iterdir()] == ["attn_mode=alibi.py,seed=1337"]


@pytest.mark.slow
def test_an_export_and_a_runs_copy_need_no_original():
    idea = shutil.move("alibi.py", Path("my idea.py").absolute())
    run = train(attn_mode=f"{idea}+gate", flattest=3)
    export.main(["out", "exported"])
    idx = tokens(1, 9)
    torch.save((idx, xsagpt.load(run)(idx)[0].detach()), "expected.pt")
    assert not any(str(Path.cwd()).encode() in text for text in snapshot("exported").values())
    idea.unlink()
    same = "idx, expected = torch.load('expected.pt'); torch.testing.assert_close({}, expected)"
    theirs = (
        "import sys, torch, transformers; sys.modules['xsagpt'] = None\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('exported', "
        "trust_remote_code=True)\n"
    )
    runs.execute([sys.executable, "-c", theirs + same.format("model(idx).logits")])
    for folder in ("out", "exported"):
        ours = "import torch, xsagpt\n" + same.format(f"xsagpt.load('{folder}')(idx)[0]")
        runs.execute([sys.executable, "-c", ours], env=os.environ | {"XSAGPT_CODE": folder})


def test_a_probe_names_the_mixer_that_it_cannot_look_into():
    with pytest.raises(UserError, match="delta cannot be probed: GatedDeltaNet is not softmax"):
        similarity.main([str(train(attn_mode="delta", max_iters=1))])


def test_each_mixer_brings_its_own_state():
    def state(mode, **settings):
        return work.decoding_state_bytes(GPTConfig(**SHAPE | settings, attn_mode=mode)) // 4

    keys_and_values = 256 * 2 * 64
    assert state("sa") == 4 * keys_and_values
    assert state("conv") == state("sa") + 4 * 3 * (3 * 64)
    assert state("mla") == 4 * 256 * (32 + 8)
    fixed = 4 * 16 * 16 + 3 * (3 * 64)
    assert state("delta") == keys_and_values + 3 * fixed
    assert state("delta", n_layer=3, block_size=2048) == 3 * fixed


def test_flops_are_the_mixers_own_or_not_claimed(monkeypatch):
    class OneMatrix(Mixer):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.c_proj = torch.nn.Linear(64, 64)

        def mix_tokens(self, inputs):
            return self.c_proj(inputs.x.cumsum(1))

    class Routed(OneMatrix):
        def mix_tokens(self, inputs):
            chosen = inputs.x[..., 0] > 0
            return inputs.x.index_put((chosen,), self.c_proj(inputs.x[chosen]))

    def flops(mode, **settings):
        return work.flops_per_token(GPTConfig(**SHAPE | settings, attn_mode=mode))

    monkeypatch.setitem(ATTENTION, "one", OneMatrix)
    monkeypatch.setitem(ATTENTION, "routed", Routed)
    assert flops("sa") == 6 * (4 * (12 * 64 * 64 + 2 * 64 * 128) + 64 * 100)
    assert flops("one") == 6 * (4 * 9 * 64 * 64 + 64 * 100)
    assert flops("routed") is None
    assert flops("delta", n_layer=3) == flops("delta", n_layer=3, block_size=1024)


def test_a_weights_optimiser_does_not_depend_on_the_size(monkeypatch):
    class Narrow(Attention):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            sizes = {"four": 4, "six": 6, "heads": config.n_head, "asked": 2, "spared": 64}
            for name, rows in sizes.items():
                self.add_module(name, torch.nn.Linear(config.n_embd, rows))

    Narrow.optimizers = {"asked": "muon", "spared.weight": "adamw"}
    monkeypatch.setitem(ATTENTION, "narrow", Narrow)
    for heads in (2, 4, 8):
        model = GPT(GPTConfig(**SHAPE | {"n_head": heads}, attn_mode="narrow"))
        kinds = kinds_of(model, Settings(optimizer="muon"))
        layers = model.transformer.h[0].attn.named_children()
        muons = {
            name
            for name, layer in layers
            if kinds[f"transformer.h.0.attn.{name}.weight"] == "hidden"
        }
        assert muons == {"c_attn", "c_proj", "six", "asked"}
    Narrow.optimizers = {"six": "sgd"}
    with pytest.raises(SettingError, match="Narrow.optimizers has 'six': 'sgd'"):
        kinds_of(model, Settings(optimizer="muon"))


def test_the_table_of_modes_serves_as_the_dictionary_that_it_was():
    assert list(ATTENTION)[:4] == ["sa", "xsa", "diff", "local"]
    assert dict(ATTENTION)["gate"] is ATTENTION["gate"]
    assert "a" not in ATTENTION and "gate" in ATTENTION and ATTENTION.get("nothing") is None
