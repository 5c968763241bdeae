"""The measurements, against dense formulas and lm-eval's own back end."""

import json
import random
from io import BytesIO
from pathlib import Path
from urllib.error import HTTPError

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import xsagpt
from tests import reference, runs
from tests.evals import first_layer, read, write_rows
from tests.llamas import chat_model, edit_config, pretrained
from tests.models import examples, lively, tokens  # noqa: F401
from tests.runs import train
from tests.vocabularies import byte_fallback, letters, saved
from xsagpt.console import UserError
from xsagpt.eval import manyshot, needles, outliers, positions, similarity, tasks
from xsagpt.measure import probes, scoring
from xsagpt.measure.examples import read_split
from xsagpt.measure.judges import Endpoint
from xsagpt.model import ATTENTION, Attention
from xsagpt.tokenizer import Tokenizer
from xsagpt.weights import export
from xsagpt.weights.load import load_model

modes = pytest.mark.parametrize("mode", ATTENTION)
some_tokens = st.lists(st.integers(0, 2), min_size=1, max_size=12)


@modes
@given(st.lists(st.tuples(some_tokens, st.lists(some_tokens, min_size=1, max_size=4)), max_size=8))
def test_shared_contexts_score_as_each_pair_alone(mode, questions):
    model = lively(attn_mode=mode, n_sink=1, block_size=16, vocab_size=3, local_window="layer")
    pairs = [(context, answer) for context, answers in questions for answer in answers]
    results, truncated = scoring.loglikelihoods(model, pairs)
    assert truncated == sum(len(context + answer) > 17 for context, answer in pairs)
    for (context, answer), (score, greedy) in zip(pairs, results, strict=True):
        log_p = model(torch.tensor([(context + answer)[-17:-1]]))[0][0, -len(answer) :].log_softmax(
            1
        )
        assert score == pytest.approx(log_p[range(len(answer)), answer].sum().item(), abs=1e-4)
        assert greedy == (log_p.argmax(1).tolist() == answer)


def test_requests_are_answered_as_lm_evals_hf_back_end_does():
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from xsagpt.measure.harness import Harnessed

    export.main([str(train(attn_mode="xsa", block_size=64, max_iters=40)), "exported"])
    ours = Harnessed(xsagpt.load("out"), Tokenizer("bytes"))
    theirs = HFLM("exported", trust_remote_code=True, device="cpu", batch_size=2)
    passage = " ".join(runs.documents(40))[:3000]
    asked = {
        "loglikelihood": [(passage, " cat"), ("", "No. 1"), ("the cat ", "sat"), ("a", " b")],
        "loglikelihood_rolling": [(passage,), ("short",)],
        "generate_until": [(passage, {"until": ["\n", "d"], "max_gen_toks": 20})],
    }
    for kind, requests in asked.items():
        instances = [Instance(kind, {}, arguments, 0) for arguments in requests]
        for a, b in zip(
            getattr(ours, kind)(instances), getattr(theirs, kind)(instances), strict=True
        ):
            assert a == (b if isinstance(b, str) else pytest.approx(b, rel=1e-5))
    assert ours.truncated == 2


@pytest.mark.parametrize("kind", ["chat", "byte fallback"])
def test_other_peoples_models_are_scored_as_lm_evals_hf_back_end_does(kind):
    """Both tokenizers begin a text with a token of their own, so a rolling request gets two."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from xsagpt.measure.harness import Harnessed

    if kind == "chat":
        chat_model(["A", "B", "<|im_end|>", "C", "<|eom|>", "Z", "Z"])
    else:
        pretrained(vocab_size=330), saved(byte_fallback(), "theirs/tokenizer.json")
        edit_config("tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    edit_config("tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    ours, theirs = Harnessed(*load_model("theirs")), HFLM("theirs", device="cpu")
    asked = {
        "loglikelihood": [("the cat", " sat"), ("", "No. 1")],
        "loglikelihood_rolling": [("the cat sat " * 40,), ("Zoë",)],
        "generate_until": [("A", {"until": ["\n"], "max_gen_toks": 9})],
    }
    for name, requests in asked.items():
        instances = [Instance(name, {}, arguments, 0) for arguments in requests]
        for a, b in zip(*(getattr(lm, name)(instances) for lm in (ours, theirs)), strict=True):
            assert a == (b if isinstance(b, str) else pytest.approx(b, rel=1e-5))


@pytest.mark.slow
def test_a_task_whose_text_the_tokenizer_loses_has_no_bits_per_byte(capsys):
    write_rows("text.jsonl.gz", [{"text": "ab雪" * 5}])
    task = {"task": "mine", "output_type": "loglikelihood_rolling", "test_split": "train"}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": "text.jsonl.gz"}}
    Path("mine.yaml").write_text(json.dumps(task | {"doc_to_text": "", "doc_to_target": "text"}))
    saved(letters("ab", "<unk>"))
    train("lossy", tokenizer="tokenizer.json", max_iters=0), train("whole", max_iters=0)
    capsys.readouterr()
    tasks.main(["lossy", "whole", "--tasks=mine.yaml"])
    said = capsys.readouterr()
    assert "lossy: the tokenizer drops, changes or does not know 60.0%" in said.err
    assert "| mine bits_per_byte | | | 8.0" in " ".join(said.out.split())


@pytest.mark.slow
def test_tasks_side_by_side_from_local_files(capsys):
    rows = [
        {"goal": f"the {i} cat", "sol1": "sat on", "sol2": "zzq xx", "label": 0} for i in range(6)
    ]
    for split in ("train", "validation"):
        write_rows(f"tasks/piqa/{split}.jsonl.gz", [*rows, rows[0] | {"label": 1}])
    write_rows("tasks/lambada_openai/test.jsonl.gz", [{"text": "the cat sat"}] * 2)
    for mode in ("sa", "local"):
        train(mode, attn_mode=mode, max_iters=20)
    options = ["--task_data=tasks", "--json=t.json", "--tasks=piqa,lambada_openai"]
    tasks.main(["sa", "local", *options])
    said, result = capsys.readouterr(), read("t.json")["local"]
    assert result["results"]["piqa"]["acc_norm,none"] == pytest.approx(6 / 7)
    assert len(result["samples"]["piqa"]) == 7
    assert result["config"]["truncated_requests"] == 14
    assert "| 50.0 | 85.71 ± 28.00 | 85.71 ± 28.00 |" in " ".join(said.out.split())  # 1.96 / 7
    assert "| mean of 2" in said.out
    assert read("sa/eval/tasks-step-20.json")["result"]["scores"]["piqa acc_norm"]["chance"] == 50


def test_task_data_reaches_the_task_as_it_was_written(capsys):
    from xsagpt.measure.harness import as_dataset

    good = {"goal": "2024-01-02", "choices": {"text": ["b", "c"]}, "note": None, "id": 1}

    def loaded(*parts):
        for i, rows in enumerate(parts):
            write_rows(f"task/test.{i}.jsonl.gz", rows)
        return as_dataset(read_split(Path("task"), "test"), "{{goal}} {{choices.text}}")

    for bad, message in (
        ({"goal": None}, "line 3: goal is null"),
        ({"choices": {"text": ["b", None]}}, "line 3: choices.text is null"),
        ({"goal": 7}, "goal are not all of one type"),
    ):
        with pytest.raises(UserError, match=message):
            loaded([good, good, good | bad])
    Path("task/test.0.jsonl.gz.bak").write_text("{}")
    data = loaded([good], [good | {"goal": "2025-03-04", "note": "unread", "id": "two"}])
    assert list(data["goal"]) == ["2024-01-02", "2025-03-04"]
    assert "and not test.0.jsonl.gz.bak" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("label", ["0", 1.0, -1, 2])
def test_an_answer_that_names_no_choice_is_refused(label):
    from xsagpt.measure.harness import load_tasks

    write_rows("rows.jsonl.gz", [{"goal": "a", "choices": ["b", "c"], "label": label}])
    task = {"task": "mine", "output_type": "multiple_choice", "test_split": "train"}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": "rows.jsonl.gz"}}
    task |= {"doc_to_text": "goal", "doc_to_choice": "choices", "doc_to_target": "label"}
    Path("mine.yaml").write_text(json.dumps(task))
    message = "answer of its first example" if label == 2 else f"mine has the answer {label!r}"
    with pytest.raises(UserError, match=message):
        load_tasks(["mine.yaml"], None)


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


@pytest.mark.parametrize(
    "mode", ["sa", "xsa", "local", "sink_logit", "forget", "shaw", "alibi", "sigmoid", "conv"]
)
@pytest.mark.parametrize("masks", [{}, {"window": 9, "document_mask": True, "n_kv_head": 2}])
def test_figure_1_against_dense_formulas(mode, masks):
    model, idx = lively(attn_mode=mode, n_sink=2, **masks), tokens(1, 80)
    with torch.no_grad():
        before, found = model(idx)[0], similarity.probe(model, idx)
    assert model(idx)[0].equal(before)
    layer = first_layer(model, idx)
    for h, v in enumerate(layer.v):
        a, unit = reference.weights(layer, h), F.normalize(v[2:])
        expected = {
            "cos_v_v": (unit @ unit.T)[tuple(torch.triu_indices(80, 80, 1))],
            "self_weight": a.diagonal()[3:],
            "cos_y_v": F.cosine_similarity(a @ v, v)[3:],
            "first_token": a[3:, 2],
            "sinks": a[3:, :2].sum(1),
        }
        expected["cos_out_v"] = expected["cos_y_v"] * (mode != "xsa")
        if mode == "local":
            centre, width = (t[3:, h] for t in reference.window(layer))
            expected |= {"window": width, "centre_behind": layer.seen.sum(1)[3:] - 1 - centre}
        for name, values in expected.items():
            assert found[name][0][h] == pytest.approx(values.mean().item(), abs=1e-9), name


def test_attention_shares_use_diffs_own_map():
    model, idx, shares = lively(attn_mode="diff"), tokens(1, 12), []
    spans, cache = torch.tensor([1, 1, 0, 0, 0, 2, 1, 1, 1, 2, 2, 2]), model.new_cache()
    with torch.no_grad():
        model(idx[:, :-1], cache=cache)
        with probes.watching(
            model, lambda seen: shares.append(probes.attention_shares(seen, spans))
        ):
            model(idx[:, -1:], cache=cache)
        lam = model.transformer.h[0].attn.lambdas()[0]
    maps = torch.stack([reference.weights(first_layer(model, idx), h)[-1] for h in range(4)])
    mixed = ((maps[0::2] - lam * maps[1::2]) / (1 - lam)).mean(0)
    assert_close(shares[0], torch.stack([mixed[spans == kind].sum() for kind in (0, 1)]))


def test_magnitudes():
    values, stream = torch.randn(20_001).exp() * torch.randn(20_001).sign(), outliers.Magnitudes()
    for part in values.split(77):
        stream.add(part)
    found, exact = stream.summary(), values.abs().sort(descending=True).values
    assert [found[f"top {rank}"] for rank in (1, 3, 100)] == exact[[0, 2, 99]].tolist()
    assert found["median"] == pytest.approx(exact[10_000].item(), rel=0.002)


@given(st.sampled_from(needles.DEPTHS), st.integers(0, 99))
def test_needles_lie_whole_at_their_depth(depth, seed):
    numbers, codec = {"Oslo": "1234", "Lima": "5678", "Rome": "9012"}, Tokenizer("bytes")
    context = needles.haystack(codec, [ord("~")] * 400, numbers, 1, depth, random.Random(seed))
    text = codec.decode(token for token, _ in context)
    assert all(text.count(f"of {city} is {n}.") == 1 for city, n in numbers.items())
    assert text[: text.index("Oslo")].count("~") == round(text.count("~") * depth / 100)
    assert len(context) + len(needles.stem("Oslo")) + needles.ANSWER_TOKENS == 400
    replies = (" 1234.", " 5678", " 77", " 12345", " a")
    assert (
        tuple(needles.outcome(r, "Oslo", numbers, text + " 77") for r in replies)
        == needles.OUTCOMES
    )


@pytest.mark.parametrize("shift", [0, 1])
def test_needles_are_scored_by_what_the_model_answers(shift, monkeypatch):
    """A stand-in that reads the number from its context, and one that is off by a digit."""
    fed, codec, real = [], Tokenizer("bytes"), needles.next_logits

    def reader(model, new, cache):
        fed[cache[0].length :] = new
        real(model, new, cache)
        context, _, question = codec.decode(fed).rpartition("\n")
        following = context.partition(question)[2] if question else ""
        letter = following[:1] or "."
        wrong = shift and question.endswith("is ")
        return F.one_hot(torch.tensor(ord("0" if wrong else letter)), 257)

    monkeypatch.setattr(needles, "next_logits", reader)
    model = lively(block_size=200, vocab_size=257)
    options = needles.NeedleOptions(needles=3, asked=2)
    with torch.no_grad():
        found = needles.trial(model, codec, [ord("~")] * 200, 50, options, random.Random(0))
        assert [verdict for verdict, _ in found] == ["nowhere" if shift else "right"] * 2


@pytest.mark.parametrize(("learns", "accuracy"), [(True, [0.25, 1]), (False, [0.25, 0.25])])
def test_many_shot_accuracy_is_that_of_what_the_model_answers(learns, accuracy, monkeypatch):
    """A stand-in that copies the label of a like demonstration, and one that ignores them."""
    fed = []

    def learner(model, new, cache):
        fed[cache[0].length :] = new
        cache[0].length = len(fed)
        shown, _, asked = bytes(fed[1:]).decode().rpartition("Text:")
        letter = shown.partition(asked)[2][:1] if learns else ""
        return F.one_hot(torch.tensor(ord(letter or shown.partition("Label: ")[2][:1] or ".")), 257)

    train(block_size=128, batch_size=1, max_iters=0)
    for split in ("train", "test"):
        pairs = zip("abcd", ("x", "y", "zp", "w"), strict=True)
        write_rows(f"icl/{split}.jsonl.gz", [{"text": a, "label_text": b} for a, b in pairs])
    monkeypatch.setattr(manyshot, "next_logits", learner)
    manyshot.main(["out", "--data=icl", "--shots=1,4", "--orders=2", "--json=a.json"])
    assert read("a.json")["models"]["out"]["accuracy"] == accuracy
    kept = read("out/eval/manyshot-step-0.json")["result"]["scores"]
    assert kept["icl, 4 shot(s)"] == 100 * accuracy[-1]


class Recurrent(Attention):
    """Adds a decaying sum of the values. Its state is no row of positions that could be cut."""

    def change_output(self, y, own, inputs):
        kept = inputs.cache.buffers if inputs.cache else {}
        sums = [kept.get("state", 0)]
        for v in own.unbind(2):
            sums.append(0.9 * sums[-1] + v)
        kept["state"] = sums[-1]
        return y + torch.stack(sums[1:], 2)


@pytest.mark.parametrize("mode", ["recurrent", "delta", "mla", "conv"])
@pytest.mark.parametrize("script", [needles, manyshot, scoring])
@torch.no_grad()
def test_a_recurrent_state_scores_as_with_a_fresh_cache(script, mode, monkeypatch):
    monkeypatch.setitem(ATTENTION, "recurrent", Recurrent)
    model, codec = lively(attn_mode=mode, block_size=150, vocab_size=257), Tokenizer("bytes")
    fed, checked = [], []

    def fresh(ids):
        return model(torch.tensor([ids]))[0][0, -1]

    def compared(model, new, cache):
        fed[cache[0].length :] = new
        checked.append(logits := scoring.next_logits(model, new, cache))
        assert_close(logits, fresh(fed))
        return logits

    if script is scoring:
        found, _ = scoring.loglikelihoods(model, [([1, 2, 3, 4], [i, 9]) for i in (5, 6)])
        for i, (score, _) in zip((5, 6), found, strict=True):
            first, second = (fresh(ids).log_softmax(0) for ids in ([1, 2, 3, 4], [1, 2, 3, 4, i]))
            assert score == pytest.approx((first[i] + second[9]).item(), abs=1e-4)
        return
    monkeypatch.setattr(script, "next_logits", compared)
    if script is needles:
        options = needles.NeedleOptions(needles=2, asked=2)
        list(needles.trial(model, codec, [ord("~")] * 150, 50, options, random.Random(0)))
    else:
        manyshot.answers(model, codec, ["x", "y"], [("a", "x")], [("b", "y"), ("c", "x")])
    assert len(checked) >= 3  # the context and two questions


@pytest.mark.slow
def test_needles_measure_attention_in_the_layers_that_have_it(capsys):
    for name, layers in (("pure", (0, 1)), ("hybrid", (0,))):
        size = {"n_layer": 2, "block_size": 128, "batch_size": 1, "eval_tokens": 128}
        train(name, attn_mode="delta", attn_layers=layers, max_iters=0, **size)
    needles.main(["pure", "hybrid", "--needles=2", "--samples=1", "--json=a.json"])
    said, found = capsys.readouterr(), read("a.json")
    assert said.out.count("not measurable") == 2
    assert all(cell["on filler"] is None and cell["right"] == 0 for cell in found["pure"])
    assert all(0 < cell["attention on answer"] < 1 - cell["on filler"] for cell in found["hybrid"])


def test_a_judge_can_be_asked_with_no_temperature(monkeypatch):
    def endpoint(request, timeout):
        if "temperature" in json.loads(request.data):
            raise HTTPError(request.full_url, 400, "", {}, BytesIO(b"Unsupported: 'temperature'"))
        return BytesIO(b'{"choices": [{"message": {"content": "yes"}}]}')

    monkeypatch.setattr("urllib.request.urlopen", endpoint)
    with pytest.raises(UserError, match="status 400.*judge_temperature=None"):
        Endpoint("http://127.0.0.1/v1", "strict")
    assert Endpoint("http://127.0.0.1/v1", "strict", temperature=None).ask("Is it?") == 1


def test_constrained_decoding_is_greedy_among_the_labels():
    model, options = lively(), {"a": [1, 2, 3, 9], "b": [1, 2, 4, 5, 9], "c": [1, 2, 4, 6, 9]}

    def prefers(context, one, other):
        logits = model(torch.tensor([context]))[0][0, -1]
        return logits[one] > logits[other]

    chosen = set()
    for context in tokens(40, 5).tolist():
        second = "b" if prefers([*context, 1, 2, 4], 5, 6) else "c"
        chosen.add(label := manyshot.choose(model, context, options, model.new_cache()))
        assert label == ("a" if prefers([*context, 1, 2], 3, 4) else second)
    assert len(chosen) > 1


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
