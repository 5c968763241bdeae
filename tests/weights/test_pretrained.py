"""GPT-2's weights, and nanoGPT's."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import xsagpt
from tests import runs
from tests.llamas import edit_config
from tests.models import lively, tokens
from tests.runs import train
from xsagpt import sample
from xsagpt.system.console import UserError
from xsagpt.weights import export


@pytest.fixture
def gpt2(download, monkeypatch):
    code = "from huggingface_hub import hf_hub_download as get\n"
    code += "get('openai-community/gpt2', 'config.json')\n"
    file = download(code + "print(get('openai-community/gpt2', 'model.safetensors'))")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: file)
    return file.parent


def test_gpt2_gives_transformers_logits(gpt2):
    ours = xsagpt.load("gpt2").double()
    theirs = transformers.GPT2LMHeadModel.from_pretrained(gpt2).double().eval()
    idx = tokens(1, 30, vocab=50257)
    with torch.no_grad():
        assert_close(ours(idx)[0], theirs(idx).logits, atol=1e-6, rtol=0)


@pytest.mark.slow
def test_gpt2_starts_a_run(gpt2, vocabulary, capsys):
    Path("a.txt").write_text("The quick brown fox jumps over the lazy dog. " * 300)
    unset = ["--n_layer=12", "--n_head=12", "--n_embd=768", "--tokenizer=None", "--dataset=a.txt"]
    xsagpt.train.main([*runs.flags(init_from="gpt2", eval_only=True), *unset])
    assert float(capsys.readouterr().out.split()[-1]) < 6  # 10.8 if untrained
    with pytest.raises(UserError, match="learned only 1024 positions"):
        xsagpt.train.main(["--init_from=gpt2", "--block_size=2048"])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_inner": 24, "activation_function": "gelu", "layer_norm_epsilon": 0.01},
        {"tie_word_embeddings": False, "reorder_and_upcast_attn": True},
    ],
)
def test_any_model_of_type_gpt2_gives_transformers_logits(settings):
    shape = {"vocab_size": 70, "n_positions": 20, "n_embd": 16, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**shape, **settings, bos_token_id=0, eos_token_id=0)
    theirs, idx = transformers.GPT2LMHeadModel(config).eval(), tokens(2, 20, vocab=70)
    with torch.no_grad():
        for p in theirs.parameters():
            p += 0.3 * torch.randn_like(p)
    theirs.save_pretrained("theirs")
    assert_close(xsagpt.load("theirs")(idx)[0], theirs(idx).logits, atol=2e-5, rtol=0)
    edit_config(scale_attn_by_inverse_layer_idx=True)
    with pytest.raises(UserError, match="has scale_attn_by_inverse_layer_idx=true"):
        xsagpt.load("theirs")


def test_a_folder_called_gpt2_is_not_mistaken_for_openais():
    train("gpt2", max_iters=1)
    with pytest.raises(UserError, match="Give openai-community/gpt2 or ./gpt2"):
        xsagpt.load("gpt2")
    assert xsagpt.load("./gpt2").config.n_embd == 16


def test_nanogpts_checkpoint_data_and_config(capsys):
    alphabet, folder = "\n abc", Path("data/tiny_char")
    folder.mkdir(parents=True)
    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(alphabet))}))
    for name, ids in (("train.bin", [2, 3, 4, 1, 0]), ("val.bin", [2, 3, 4, 1, 0, 0])):
        np.uint16(ids * 100).tofile(folder / name)
    shape = {
        "n_layer": 2,
        "n_head": 4,
        "n_embd": 24,
        "block_size": 80,
        "bias": True,
        "vocab_size": 5,
    }
    model = lively(torch.float32, **shape, head_dim=None, pos_emb="learned", embed_norm=False)
    state = {
        f"_orig_mod.{k}": w[:5] if w.shape == (64, 24) else w for k, w in model.state_dict().items()
    }
    Path("theirs").mkdir()
    stored = {
        "model": state,
        "model_args": shape | {"dropout": 0.2},
        "config": {"dataset": "tiny_char"},
    }
    torch.save(stored, "theirs/ckpt.pt")
    idx = tokens(1, 9, vocab=5)
    assert_close(xsagpt.load("theirs")(idx)[0], model(idx)[0])

    Path("theirs.py").write_text(
        "dataset = 'tiny_char'\ninit_from = 'theirs/ckpt.pt'\ngradient_accumulation_steps = 1\n"
        "batch_size = 4\nblock_size = 16\nmax_iters = 60\nlearning_rate = 3e-2\ndecay_lr = False\n"
        "eval_iters = 2\nalways_save_checkpoint = False\ncompile = False\ndevice = 'cpu'\n"
    )
    xsagpt.train.main(["theirs.py"])
    capsys.readouterr()
    sample.main(["out", "--start=ab", "--temperature=0", "--max_new_tokens=6"])
    assert capsys.readouterr().out == "abc \nabc\n"
    export.main(["out", "exported"])
    loaded = transformers.AutoTokenizer.from_pretrained("exported", trust_remote_code=True)
    assert loaded("c a\n").input_ids == [4, 1, 2, 0]


def test_a_pickle_that_holds_code_is_not_run():
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": Code()}, "ckpt.pt")
    Path("meta.pkl").write_bytes(pickle.dumps(Code()))
    with pytest.raises(UserError, match="ckpt.pt is not a whole nanoGPT checkpoint"):
        xsagpt.load("ckpt.pt")
    with pytest.raises(UserError, match="meta.pkl.*refers to code"):
        train(dataset=".", tokenizer=None)
    assert not Path("ran").exists()
