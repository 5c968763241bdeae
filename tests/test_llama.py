"""Checkpoints of Llama's family, against transformers."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import xsagpt
from tests import runs
from tests.models import tokens
from tests.runs import column, train
from tests.vocabularies import byte_level, saved
from xsagpt import sample
from xsagpt.console import UserError
from xsagpt.eval import manyshot, needles, similarity
from xsagpt.weights import export
from xsagpt.weights.load import load_model

SHAPE = {"vocab_size": 310, "hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}


def pretrained(family="Llama", shard="1GB", **settings):
    """Saved in theirs/."""
    config = getattr(transformers, f"{family}Config")(**SHAPE | settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    with torch.no_grad():
        for p in model.parameters():
            p += 0.2 * torch.randn_like(p)
    model.save_pretrained("theirs", max_shard_size=shard)
    return model


def edit_config(**changes):
    path = Path("theirs/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"rope_theta": 500.0, "rms_norm_eps": 1e-2}),
        ("Llama", {"tie_word_embeddings": True, "shard": "5KB", "num_key_value_heads": 2}),
        ("Llama", {"attention_bias": True, "mlp_bias": True}),
        ("Qwen3", {"head_dim": 12}),
        ("Mistral", {"sliding_window": 9}),
    ],
)
def test_the_logits_are_transformers(family, settings):
    theirs, idx = pretrained(family, **settings), tokens(2, 40, vocab=310)
    assert_close(xsagpt.load("theirs")(idx)[0], theirs(idx).logits, atol=1e-4, rtol=0)
    edit_config(rope_parameters=None, rope_theta=theirs.config.rope_parameters["rope_theta"])
    assert_close(xsagpt.load("theirs")(idx)[0], theirs(idx).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "rope_scaling.*llama3"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.*linear"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gemma"}, "model_type=gemma"),
        ({"num_hidden_layers": 1}, "holds transformer.h.1"),
        ({"tie_word_embeddings": True}, "they differ"),
    ],
)
def test_what_the_network_lacks_is_refused_by_name(changes, message):
    pretrained()
    edit_config(**changes)
    with pytest.raises(UserError, match=message):
        xsagpt.load("theirs")


def test_a_model_on_the_hub_is_sampled_probed_and_exported(hub, capsys):
    theirs, tokenizer = pretrained(shard="5KB"), saved(byte_level(), "theirs/tokenizer.json")
    hub.publish("some/llama", {path.name: path.read_bytes() for path in Path("theirs").iterdir()})
    idx = torch.tensor([tokenizer.encode("the cat").ids])
    expected = theirs.generate(idx, max_new_tokens=8, do_sample=False, eos_token_id=999)[0]
    sample.main(["some/llama", "--start=the cat", "--temperature=0", "--max_new_tokens=8"])
    assert tokenizer.decode(expected.tolist(), False).startswith(capsys.readouterr().out[:-1])
    similarity.main(["some/llama", "--dataset=corpus.jsonl", "--samples=1", "--json=a.json"])
    assert len(json.loads(Path("a.json").read_text())["llama"]["cos_y_v"]["1"]) == 2
    export.main(["some/llama", "exported"])
    assert_close(xsagpt.load("exported")(idx)[0], theirs(idx).logits, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="some/other does not exist on this machine"):
        xsagpt.load("some/other")
    with pytest.raises(UserError, match="theirs/other does not exist. Give"):
        xsagpt.load("theirs/other")


@pytest.mark.parametrize("source", ["theirs", "first"])
def test_a_variant_that_starts_as_the_identity_can_be_added(source):
    theirs = pretrained()
    saved(byte_level())
    with pytest.raises(UserError, match="theirs holds no tokenizer.json"):
        train(init_from="theirs", tokenizer=None)
    start = {"init_from": "theirs", "tokenizer": "tokenizer.json"}
    with runs.corpus(tokenizer="tokenizer.json") as opened:
        held_out = torch.tensor(opened.validation(80).tolist())
    expected = theirs(held_out, labels=held_out).loss.item()
    train("first", **start, max_iters=0)
    start["init_from"] = source
    gated = start | {"attn_mode": "xsa", "xsa_gate": True}
    train(**gated, max_iters=3)
    assert column("out", "val_loss")[0] == pytest.approx(expected, abs=1e-5)
    assert xsagpt.load("out").transformer.h[1].attn.xsa_alpha.abs().min() > 0
    runs.assert_same_run(train(**gated), train("whole", **gated))
    for other in ({"attn_mode": "xsa"}, {"attn_mode": "gate"}, gated | {"window": 40}):
        with pytest.raises(UserError, match="Only a variant that starts by changing nothing"):
            train("other", **start | other)
    saved(byte_level(size=290), "another.json")
    with pytest.raises(UserError, match="tokenizer=another.json, but the weights of first"):
        train("other", init_from="first", tokenizer="another.json")


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_finds_needles_and_learns_labels_from_examples(download):
    """The positive control: a model that can do both, through the real cache and scoring."""
    code = "from huggingface_hub import hf_hub_download as get\n"
    code += "for name in ('tokenizer.json', 'config.json', 'model.safetensors'):\n"
    code += "    path = get('HuggingFaceTB/SmolLM2-135M', name)\nprint(path)"
    model, tokenizer = load_model(download(code).parent)
    filler = tokenizer.encode((runs.ROOT / "LICENSE").read_text()).tolist()[:130]
    options = needles.NeedleOptions(needles=4, asked=3)
    found = needles.trial(model, tokenizer, filler, 50, options, random.Random(0))
    assert [verdict for verdict, _ in found] == ["right"] * 3

    labels = {"Who": "person", "Where": "place"}
    asked = ["Who is he?", "Where is it?", "Where am I?", "Who won?", "Who ran?", "Where is Rome?"]
    asked += ["Who sang?", "Where are they?", "Where is Oslo?", "Who is she?"]
    examples = [(question, labels[question.split()[0]]) for question in asked]
    right = manyshot.answers(model, tokenizer, [*labels.values()], examples[:6], examples[6:])
    assert right == [True] * 4
