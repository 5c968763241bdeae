"""Exports, as transformers and xsagpt load them."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers.dynamic_module_utils import get_relative_imports

import xsagpt
from tests import runs
from tests.evals import read
from tests.models import VARIANTS, tokens
from tests.runs import train
from xsagpt.measure.generate import generate
from xsagpt.model import ATTENTION
from xsagpt.system.console import UserError
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.weights import export


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_export_gives_the_same_logits_and_text(variant):
    ours = xsagpt.load(train(**VARIANTS[variant], n_sink=1, learning_rate=0.05))
    export.main(["out", variant])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(variant, trust_remote_code=True)
    idx, mask = tokens(3, 8, vocab=256), torch.ones(3, 8, dtype=torch.long)
    mask[1, :3] = mask[2, 6:] = 0
    assert xsagpt.load(variant)(idx)[0].equal(ours(idx)[0])
    assert_close(theirs(idx, labels=idx).loss, ours(idx[:, :-1], idx[:, 1:])[1])
    for row, real, logits in zip(idx, mask.bool(), theirs(idx, mask).logits, strict=True):
        assert_close(logits[real], ours(row[real][None])[0][0])

    options = {"attention_mask": mask[:2], "max_new_tokens": 12, "eos_token_id": 999}
    out = theirs.generate(idx[:2], **options, output_logits=True, return_dict_in_generate=True)
    for i, (row, real) in enumerate(zip(idx[:2], mask.bool(), strict=False)):
        new = torch.cat(list(generate(ours, row[real][None], 12, temperature=0)), 1)
        assert out.sequences[i, 8:].equal(new[0])
        assert_close(out.logits[4][i], ours(torch.cat([row[real][None], new[:, :4]], 1))[0][0, -1])
    options |= {"num_beams": 3, "max_new_tokens": 6, "length_penalty": 0.0}
    beams = theirs.generate(idx[:2], **options, output_scores=True, return_dict_in_generate=True)
    best = beams.sequences[:1]
    log_p = ours(best)[0].log_softmax(-1)[0, 7:-1].gather(1, best[0, 8:, None]).sum()
    assert_close(beams.sequences_scores[0], log_p, atol=1e-4, rtol=0)


def test_a_class_that_has_no_file_is_not_exported(monkeypatch):
    monkeypatch.setitem(ATTENTION, "mine", type("Mine", (ATTENTION["xsa"],), {}))
    with pytest.raises(UserError, match="mine was put in ATTENTION from outside"):
        export.main([str(train(attn_mode="mine")), "exported"])
    assert not Path("exported").exists()


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def exported(request):
    export.main([str(train(tie_head=request.param)), "exported"])
    return transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)


DRAWING = """
import torch
from scale import SCALE
from xsagpt.model import Attention

class Turned(Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.turn = torch.randn(config.head_size, config.head_size)
        self.register_buffer("shift", torch.randn(config.head_size), persistent=False)
        self.gains = torch.arange(config.head_size) * SCALE

    def change_qkv(self, q, k, v, inputs):
        return q, k, (v @ self.turn.to(v) + self.shift) * self.gains
"""


@pytest.fixture
def drawing():
    """An idea with random and constant tensors that are no weights, and a helper beside it."""
    Path("mine").mkdir()
    Path("mine/scale.py").write_text("SCALE = 0.5\n")
    Path("mine/turned.py").write_text(DRAWING)
    return {"attn_mode": Path("mine/turned.py").absolute(), "learning_rate": 0.05, "seed": 5}


def held_out_loss(model):
    with runs.corpus() as corpus:
        rows = torch.tensor(corpus.validation(80).astype(int))
    if isinstance(model, transformers.PreTrainedModel):
        return cross_entropy(model(rows[:, :-1]).logits.mT, rows[:, 1:]).item()
    return model(rows[:, :-1], rows[:, 1:])[1].item()


def test_what_an_idea_drew_is_part_of_the_trained_network(drawing):
    trained = runs.column(train(**drawing), "val_loss")[-1]
    export.main(["out", "exported"])
    assert not any(os.getcwd().encode() in text for text in runs.snapshot("exported").values())
    theirs = transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    train("again", **drawing | {"seed": 6}, init_from="out", max_iters=0, dropout=0.1)
    losses = [held_out_loss(m) for m in (xsagpt.load("out"), xsagpt.load("again"), theirs)]
    assert losses == pytest.approx([trained] * 3, abs=1e-5)


def test_a_checkpoint_that_lacks_what_was_drawn_gets_it_from_its_seed(drawing, monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr("xsagpt.net.initial.save_what_was_drawn", lambda *_: None)
        trained = runs.column(train(**drawing, model_check=False), "val_loss")[-1]
    assert held_out_loss(xsagpt.load("out")) == pytest.approx(trained, abs=1e-5)
    record = Path("out/config.json")
    record.write_text(record.read_text().replace('"cpu"', '"cuda"'))
    with pytest.raises(UserError, match="lacks .*turn, which only its own seed and device"):
        xsagpt.load("out")


def test_an_older_export_that_lacks_what_was_drawn_is_refused(drawing, monkeypatch):
    """0.3.0 wrote format 1, and drew such tensors anew for it."""
    export.main([str(train(**drawing, max_iters=1)), "exported"])
    stored = read("exported/config.json")
    code = {key: stored["code"][key] for key in ("config", "fingerprint")}
    older = stored | {"format": 1, "model_digest": "", "code": code}
    Path("exported/config.json").write_text(json.dumps(older))
    shutil.copytree("mine", ".", dirs_exist_ok=True)
    monkeypatch.setenv("XSAGPT_CODE", "current")
    with pytest.raises(UserError, match="exported lacks its .*turn. Export its run again"):
        xsagpt.load("exported")


def test_an_export_imports_each_of_its_files_directly():
    """transformers 5.0 to 5.9 copy no others from a local folder."""
    export.main([str(train(attn_mode="gate", max_iters=1)), "exported"])
    files = {path.stem for path in Path("exported").glob("*.py")} - {"modeling_xsagpt"}
    assert set(get_relative_imports("exported/modeling_xsagpt.py")) == files


def test_the_trainer_gets_the_same_step_however_it_accumulates(exported):
    rows = [{"input_ids": row, "labels": row.clone()} for row in tokens(8, 12)]
    rows[0]["labels"][:7] = -100  # so that micro-batches count unequally
    found = []
    for batch, accumulation in ((2, 4), (8, 1)):
        arguments = transformers.TrainingArguments(
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=accumulation,
            **{"max_steps": 1, "logging_steps": 1, "learning_rate": 0.0, "save_strategy": "no"},
            **{"use_cpu": True, "report_to": "none"},
        )
        trainer = transformers.Trainer(exported, arguments, train_dataset=rows)
        trainer.train()
        found.append([trainer.state.log_history[0][key] for key in ("loss", "grad_norm")])
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_an_export_refuses_what_it_would_ignore(exported):
    idx = tokens(1, 6)
    assert exported(idx, position_ids=torch.arange(6)[None]).logits.equal(exported(idx).logits)
    for name, value in {
        "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]),
        "output_hidden_states": True,
        "inputs_embeds": torch.zeros(1, 6, 16),  # as well as the ids
    }.items():
        with pytest.raises(ValueError, match=name):
            exported(idx, **{name: value})
    with pytest.raises(ValueError, match="output_attentions"):
        exported.generate(idx, max_new_tokens=1, output_attentions=True)
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        exported.resize_token_embeddings(300)
    assert (exported.config.hidden_size, exported.config.num_hidden_layers) == (16, 2)


def test_an_export_takes_vectors_in_place_of_ids():
    export.main([str(train(attn_mode="xsa", n_sink=1, learning_rate=0.05)), "exported"])
    model = transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    idx, mask = torch.arange(12).view(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    table = model.get_input_embeddings().weight
    vectors = table[idx].detach().requires_grad_()
    by_ids = model(idx, mask, labels=idx)
    by_vectors = model(inputs_embeds=vectors, attention_mask=mask, labels=idx)
    assert by_vectors.logits.equal(by_ids.logits)
    (gradient,) = torch.autograd.grad(by_vectors.loss, vectors)  # what prompt tuning follows
    assert gradient.any(-1).tolist() == [[1, 1, 1, 1, 1, 0], [0, 0, 1, 1, 1, 0]]
    for beams in (1, 2):
        options = {"attention_mask": mask, "max_new_tokens": 4, "num_beams": beams}
        new = model.generate(inputs_embeds=vectors.detach(), **options)
        assert new.equal(model.generate(idx, **options)[:, 6:])

    export.main([str(train("masked", document_mask=True, max_iters=0)), "needs_ids"])
    model = transformers.AutoModelForCausalLM.from_pretrained("needs_ids", trust_remote_code=True)
    with pytest.raises(ValueError, match="its document_mask needs the ids"):
        model(inputs_embeds=vectors)


def test_an_idea_of_any_part_is_exported():
    Path("mine.py").write_text(
        "from xsagpt.model import MLP\nfrom xsagpt.optim import AdamW\n"
        "class Odd(MLP):\n def forward(self, x, inputs):\n"
        "  return super().forward(x, inputs) * (inputs.tokens % 2)[..., None]\n"
        "class Same(AdamW): ...\n"
    )
    export.main([str(train(idea="mine.py", learning_rate=0.05)), "exported"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    idx = tokens(2, 9)
    assert_close(theirs(idx).logits, xsagpt.load("exported")(idx)[0])
    with pytest.raises(ValueError, match="its idea needs the ids"):
        theirs(inputs_embeds=torch.zeros(1, 3, 16))


def test_an_idea_that_needs_more_than_lies_beside_it_is_not_exported():
    Path("mine.py").write_text(
        "import tests.models\nfrom xsagpt.model import Attention\nclass Mine(Attention): ...\n"
    )
    with pytest.raises(UserError, match="mine.py imports tests.models, which an export would lack"):
        export.main([str(train(attn_mode="mine.py", max_iters=1)), "exported"])


@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_an_export_that_transformers_saved_again_loads(exported, shard):
    exported.save_pretrained("again", max_shard_size=shard)
    idx = tokens(2, 9)
    assert xsagpt.load("again")(idx)[0].equal(xsagpt.load("out")(idx)[0])


@pytest.mark.parametrize("name", ["bytes", "python-1k", "gpt2-4k", "gpt2"])
def test_an_exported_tokenizer_gives_the_same_ids(name, vocabulary):
    export.main([str(train(tokenizer=name, max_iters=1)), "exported"])
    theirs = transformers.AutoTokenizer.from_pretrained("exported", trust_remote_code=True)
    text = (runs.ROOT / "LICENSE").read_text() + " it's  雪\t🙂 1234"
    assert theirs(text).input_ids == Tokenizer(name).encode(text).tolist()
    assert theirs.decode(theirs(text).input_ids) == text
    assert theirs(["a", "b c d"], padding=True).input_ids[0][0] == Tokenizer(name).eot


@pytest.mark.slow
def test_an_export_needs_no_xsagpt_and_overwrites_nothing():
    export.main([str(train(attn_mode="xsa+local", window=4)), "exported"])
    code = "import sys; sys.modules['xsagpt'] = None\nfrom transformers import pipeline\n"
    code += "go = pipeline('text-generation', 'exported', trust_remote_code=True)\n"
    code += "text = go('No.', max_new_tokens=5, do_sample=False)[0]['generated_text']\n"
    code += "print('said', ascii(text))"
    ours = xsagpt.load("out")
    new = torch.cat(list(generate(ours, torch.tensor([list(b"No.")]), 5, temperature=0)), 1)
    expected = "No." + Tokenizer("bytes").decode(new[0])
    assert f"said {expected!a}" in runs.execute([sys.executable, "-c", code]).splitlines()
    with pytest.raises(UserError, match="not an empty folder"):
        export.main(["out", "exported"])
    with pytest.raises(UserError, match="holds no model"):
        xsagpt.load(".")
