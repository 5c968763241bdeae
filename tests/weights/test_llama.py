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
from tests.llamas import chat_model, edit_config, pretrained, read
from tests.models import tokens
from tests.runs import column, train
from tests.vocabularies import byte_level, saved
from xsagpt import sample
from xsagpt.eval import manyshot, needles, similarity
from xsagpt.system.console import UserError
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.weights import export
from xsagpt.weights.load import SavedModel

# With head_dim=16 and rope_theta=500, pairs of channels lie in each of its three bands.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"rope_theta": 500.0, "rms_norm_eps": 1e-2}),
        ("Llama", {"tie_word_embeddings": True, "shard": "5KB", "num_key_value_heads": 2}),
        ("Llama", {"attention_bias": True, "mlp_bias": True}),
        ("Llama", {"head_dim": 16, "rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
        ("Qwen2", {"tie_word_embeddings": True}),
        ("Qwen3", {"head_dim": 12}),
        ("Mistral", {"sliding_window": 9}),
    ],
)
def test_the_logits_are_transformers(family, settings):
    theirs, idx = pretrained(family, **settings), tokens(2, 40, vocab=310)
    assert_close(xsagpt.load("theirs")(idx)[0], theirs(idx).logits, atol=1e-4, rtol=0)
    rope = dict(theirs.config.rope_parameters)  # and as transformers 4 wrote it
    theta, scaled = rope.pop("rope_theta"), rope["rope_type"] != "default"
    edit_config(rope_parameters=None, rope_theta=theta, rope_scaling=rope if scaled else None)
    assert_close(xsagpt.load("theirs")(idx)[0], theirs(idx).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor=null"),
        ({"rope_parameters": LLAMA3 | {"beta": 2}}, "has beta=2"),
        ({"rope_parameters": None, "rope_scaling": {"type": "yarn"}}, 'type="yarn"'),
        ({"rope_scaling": LLAMA3}, "has rope_parameters="),
        ({"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps=NaN"),
        ({"is_causal": False}, "is_causal=false"),
        ({"residual_multiplier": 0.2}, "residual_multiplier=0.2"),
        ({"tie_word_embeddings": "false"}, 'tie_word_embeddings="false"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures="),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types="),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window=true"),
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
    for other in ({"attn_mode": "xsa"}, {"attn_mode": "gate"}, gated | {"logit_cap": 5.0}):
        with pytest.raises(UserError, match="Only a variant that starts by changing nothing"):
            train("other", **start | other)
    saved(byte_level(size=290), "another.json")
    with pytest.raises(UserError, match="tokenizer=another.json, but the weights of first"):
        train("other", init_from="first", tokenizer="another.json")


def test_masks_can_be_added_since_they_have_no_weights():
    theirs = pretrained("Qwen2")
    saved(byte_level(), "theirs/tokenizer.json")
    start = {"init_from": "theirs", "tokenizer": None}
    masked = xsagpt.load(train("masked", **start, document_mask=True, window=3, max_iters=0))
    idx = torch.tensor([[7, 8, 0, 9, 10, 11, 12, 13]])  # a document begins at 0
    query, key = torch.arange(8)[:, None], torch.arange(8)
    seen = (key <= query) & (key > query - 3) & ((key >= 2) == (query >= 2))
    expected = theirs(idx, torch.where(seen, 0.0, -torch.inf)[None, None]).logits
    assert_close(masked(idx)[0], expected, atol=1e-4, rtol=0)
    assert len(column(train(**start, document_mask=True, max_iters=2), "loss")) == 2


def test_stop_tokens_come_from_the_models_own_files(capsys):
    chat_model(["A", "B", "<|im_end|>", "C", "<|eom|>", "Z", "Z"])
    export.main(["theirs", "exported"])
    train("tuned", init_from="theirs", tokenizer=None, max_iters=1, learning_rate=1e-6)
    export.main(["tuned", "tuned_export"])
    for name in ("theirs", "exported", "tuned", "tuned_export"):
        capsys.readouterr()
        sample.main([name, "--start=A"])
        said = capsys.readouterr()
        assert said.out == "AB<|im_end|>C\n"
        assert ("not applied" in said.err and "penalty=1.1" in said.err) == ("tuned" not in name)
    sample.main(["theirs", "--start=A", "--stop=False", "--max_new_tokens=6"])
    assert capsys.readouterr().out == "AB<|im_end|>C<|eom|>ZZ\n"

    for file in ("config.json", "generation_config.json"):
        assert read(f"exported/{file}")["eos_token_id"] == [1, 2]
        assert read(f"tuned_export/{file}")["eos_token_id"] == [1, 2, 0]  # which parted its texts
    named = read("exported/tokenizer_config.json")
    assert (named["bos_token"], named["eos_token"]) == ("<|begin|>", "<|halt|>")
    assert Tokenizer(SavedModel("tuned").tokenizer).name == SavedModel("theirs").codec.name


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("generation_config.json", '{"eos_token_id": "2"}', "eos_token_id='2' is not an id"),
        ("generation_config.json", '{"eos_token_id": [1,', "generation_config.json cannot be read"),
        ("tokenizer_config.json", '{"eos_token": "</s>"}', "eos_token='</s>' is no token"),
        ("config.json", '{"model_type": "llama",}', "config.json cannot be read"),
    ],
)
def test_a_damaged_file_of_the_model_is_named(file, content, message):
    chat_model(["A", "B"])
    Path("theirs", file).write_text(content)
    with pytest.raises(UserError, match=message):
        xsagpt.load("theirs")


def test_a_window_that_qwen_does_not_use_is_not_applied():
    """Qwen2.5's own config.json names one."""
    pretrained("Qwen2"), edit_config(sliding_window=3, max_window_layers=1, use_mrope=False)
    theirs, idx = transformers.AutoModelForCausalLM.from_pretrained("theirs"), tokens(1, 20)
    assert_close(xsagpt.load("theirs")(idx)[0], theirs(idx).logits, atol=1e-4, rtol=0)


def test_a_mistake_in_an_exports_config_is_named():
    chat_model(["A", "B"]), export.main(["theirs", "exported"])
    stored = read("exported/config.json")
    for change, message in (
        ({"format": "1"}, "format='1'"),
        ({"format": 3}, "Upgrade"),
        ({"model": stored["model"] | {"rope_base": None}}, "rope_base=None"),
        ({"model": stored["model"] | {"norm_eps": float("nan")}}, "norm_eps=nan"),
    ):
        Path("exported/config.json").write_text(json.dumps(stored | change))
        with pytest.raises(UserError, match=message):
            xsagpt.load("exported")


def test_a_token_past_the_embedding_is_an_error_only_where_it_occurs():
    tokenizer = byte_level()
    size = tokenizer.get_vocab_size()
    theirs, idx = pretrained(vocab_size=size), tokens(1, 9, vocab=size)
    tokenizer.add_tokens(["[PAD]"])
    saved(tokenizer, "theirs/tokenizer.json")
    edit_config("tokenizer_config.json", pad_token="[PAD]")
    assert_close(xsagpt.load("theirs")(idx)[0], theirs(idx).logits, atol=1e-4, rtol=0)
    train(init_from="theirs", tokenizer=None, max_iters=1)
    export.main(["out", "exported"])
    assert read("exported/generation_config.json")["pad_token_id"] < size
    with pytest.raises(UserError, match=rf"holds '\[PAD\]', which has id {size}"):
        sample.main(["exported", "--start=the [PAD]"])
    saved(byte_level(size=size + 5), "theirs/tokenizer.json")
    with pytest.raises(UserError, match=f"the tokenizer has {size + 5} ids"):
        xsagpt.load("theirs")


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_finds_needles_and_learns_labels_from_examples(download):
    """The positive control: a model that can do both, through the real cache and scoring."""
    code = "from huggingface_hub import hf_hub_download as get\n"
    code += "for name in ('tokenizer.json', 'config.json', 'model.safetensors'):\n"
    code += "    path = get('HuggingFaceTB/SmolLM2-135M', name)\nprint(path)"
    source = SavedModel(download(code).parent)
    model, tokenizer = source.load(), source.codec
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
