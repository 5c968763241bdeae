"""Writing, judging and judging the judge. The judges here are stand-ins with known answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.evals import read, write_rows
from tests.llamas import pretrained
from tests.runs import train
from tests.vocabularies import byte_level
from xsagpt.eval import hallucination
from xsagpt.measure import calibration, judges
from xsagpt.measure.faithfulness import Case, read_cases
from xsagpt.system.console import SettingError, UserError
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.weights.load import SavedModel

STORY = "Ann sold her old red boat in May. It rained all week. Bob bought it for ten pounds."
CASE = Case(STORY, "", "Ann sold a boat.", "Bob has a boat now.")


@pytest.fixture
def server(monkeypatch):
    """An endpoint on loopback. It first gives `faults`, and then says no to any unicorn."""
    state = SimpleNamespace(faults=[], asked=[], slept=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.asked.append((self.path, self.headers["Authorization"], body))
            reply = state.faults.pop(0) if state.faults else None
            if reply == "hang up":
                return
            reply = reply or ("No." if "unicorn" in body["messages"][0]["content"] else "**Yes**")
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Retry-After", "7" if reply == 429 else "")
            self.end_headers()
            message = {"choices": [{"message": {"content": reply}}]}
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(message).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setattr(judges, "time", SimpleNamespace(sleep=state.slept.append))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        monkeypatch.setenv("OPENAI_BASE_URL", state.url)
        state.flags = [f"--judge={state.url}", "--judge_model=big"]
        yield state
        http.shutdown()


def test_an_endpoint_is_asked_again_only_when_that_may_help(server):
    judge = judges.Endpoint(server.url, "big")
    server.faults += [429, 503, "hang up", b"<html>", "No hallucination here"]
    assert judge.score(CASE) == 1
    assert server.slept == [7, 2, 4, 8, 16]
    path, key, body = server.asked[-1]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer made-up", "big")
    assert all(text in body["messages"][0]["content"] for text in CASE)
    assert judge.score(CASE._replace(output="A unicorn")) == 0
    server.faults += [401]
    with pytest.raises(UserError, match="status 401.*OPENAI_API_KEY"):
        judge.score(CASE)
    server.faults += [b"{}"] * 6
    with pytest.raises(UserError, match="failed 6 times, last with a reply that is neither"):
        judge.score(CASE)


def test_the_key_goes_only_to_the_server_that_it_belongs_to(server, monkeypatch):
    for home in ("", "http://127.0.0.1/v1", server.url.replace("http", "https")):  # never asked
        monkeypatch.setenv("OPENAI_BASE_URL", home)
        judges.Endpoint(server.url, "big")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/")
    judges.Endpoint(server.url, "big")
    assert [key for _, key, _ in server.asked] == [None, None, None, "Bearer made-up"]
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert judges.key_for("https://api.openai.com/v1") == "made-up"
    assert not judges.key_for("http://api.openai.com/v1")


def test_finished_rulings_outlive_a_command_with_other_options(server):
    rows = [
        {"document": f"Story {i}", "summary": f"It is about {label}", "faithful": label}
        for i in range(4)
        for label in (True, False)
    ]
    write_rows("labelled.jsonl.gz", rows)
    command, path = ["--calibrate=labelled.jsonl.gz", *server.flags], "out/eval/hallucination.json"
    hallucination.main(command)
    first = read(path)["calibration"]
    server.faults += [None, 400]
    with pytest.raises(UserError, match="status 400"):
        hallucination.main([*command, "--judge_model=other"])
    hallucination.main([*command, "--samples=2"])
    assert [earlier["calibration"] for earlier in read(path)["earlier"]] == [first]
    server.asked.clear()
    hallucination.main(command)
    assert len(server.asked) == 1  # the trial
    assert read(path)["calibration"] == first
    assert [len(earlier["calibration"]["rulings"]) for earlier in read(path)["earlier"]] == [4]


def test_the_judges_temperature_can_be_left_out_and_rulings_keep_to_theirs(server):
    rows = [
        {"document": f"Story {i}", "summary": f"It is about {label}", "faithful": label}
        for i in range(2)
        for label in (True, False)
    ]
    write_rows("labelled.jsonl.gz", rows)
    command = ["--calibrate=labelled.jsonl.gz", *server.flags]
    server.faults += [None] * 3 + [400]
    with pytest.raises(UserError, match="status 400"):
        hallucination.main(command)
    assert {body["temperature"] for *_, body in server.asked} == {0}
    server.asked.clear()
    hallucination.main([*command, "--judge_temperature=None"])
    assert ["temperature" in body for *_, body in server.asked] == [False] * (1 + len(rows))
    with pytest.raises(SettingError, match="is for an endpoint"):
        hallucination.main([command[0], "--judge_temperature=1"])


def test_copies_and_silence_do_not_win_and_rulings_outlive_a_failure(server, monkeypatch, capsys):
    written = {"fair": CASE.output, "liar": "Ann sold a unicorn.", "copier": STORY, "mute": "The"}
    write_rows("news/test.jsonl.gz", [{"document": f"{STORY} {i}", "summary": "x"} for i in "abc"])
    for name in written:
        train(name, block_size=128, batch_size=1, max_iters=0)
    outputs = iter([text for text in written.values() for _ in range(3)] * 2)
    monkeypatch.setattr(hallucination, "write", lambda *_: next(outputs))
    command = [*written, "--data=news", "--max_new_tokens=8", *server.flags]
    server.faults += [None] * 5 + [400]
    with pytest.raises(UserError, match="status 400"):
        hallucination.main(command)
    assert read("out/eval/hallucination.json")["models"]["mute"]["news"][0]["output"] == "The"
    server.asked.clear()
    hallucination.main(command)
    assert len(server.asked) == 1 + 9 - 4  # the trial, and those that were not yet judged

    found = {name: read(f"{name}/eval/hallucination-step-0.json") for name in written}
    assert [list(kept["result"]["scores"].values()) for kept in found.values()] == [
        *([100, 100], [0, 0], [100, 0], [0, 0])
    ]
    assert len({str(kept["conditions"]) for kept in found.values()}) == 1
    said = capsys.readouterr().out
    cells = [[cell.strip() for cell in line.split("|")] for line in said.splitlines()]
    empty_and_copied = {row[3]: row[8:10] for row in cells if len(row) > 9}
    assert (empty_and_copied["copier"], empty_and_copied["mute"]) == (["0", "100"], ["100", "0"])
    assert "Model-labelled, by big" in said


def test_a_trained_model_writes_from_as_much_of_the_source_as_fits(server, capsys):
    Path("a.txt").write_text("Answer: a cat\n" * 300)
    steps = {"max_iters": 150, "lr_decay_iters": 150, "learning_rate": 0.02}
    train(dataset="a.txt", block_size=112, tokens_per_step=224, **steps)
    write_rows("qa.jsonl.gz", [{"context": STORY, "question": "Who?", "answer": 1}])
    hallucination.main(["out", "--data=qa.jsonl.gz", "--max_new_tokens=16", *server.flags])
    (row,) = read("out/eval/hallucination.json")["models"]["out"]["qa.jsonl.gz"]
    assert (row["source"], row["output"]) == (
        STORY.removesuffix(" bought it for ten pounds."),
        "a cat",
    )
    assert "1 source(s) lost their end" in capsys.readouterr().err
    with pytest.raises(UserError, match="no room for the source"):
        hallucination.main(["out", "--data=qa.jsonl.gz", *server.flags])
    with pytest.raises(SettingError, match="judge_model"):
        hallucination.main(["out", "--data=qa.jsonl.gz", server.flags[0]])
    write_rows("bad.jsonl.gz", [{"document": "a", "summary": "b"}, {"document": "a"}])
    with pytest.raises(UserError, match="line 2 has no text in 'summary'"):
        read_cases("bad.jsonl.gz")


@pytest.mark.parametrize(
    ("tokens", "kept"),
    [(b"\n One. Two\nThree", "One. Two"), (b"One. Tw", "One."), (b"One. Two.", "One. Two.")],
)
def test_an_output_is_its_first_line_without_a_last_half_sentence(tokens, kept, monkeypatch):
    monkeypatch.setattr(hallucination, "generate", lambda *_, **__: iter(tokens))
    model = SimpleNamespace(lm_head=torch.nn.Linear(1, 1))
    assert hallucination.write(model, Tokenizer("bytes"), [0], 99) == kept


def test_every_part_of_a_folders_test_set_is_read_once():
    Path("news").mkdir()
    for name in ("test.0.jsonl", "test.1.jsonl", "test_2.jsonl", "train.jsonl"):
        Path("news", name).write_text(json.dumps({"document": name, "summary": "x"}))
    write_rows("news/test.1.jsonl.gz", [{"document": "test.1.jsonl", "summary": "x"}])
    read = [case.source for case in read_cases("news")]
    assert read == ["test.0.jsonl", "test.1.jsonl", "test_2.jsonl"]
    write_rows("news/test.1.jsonl.gz", [{"document": "no copy", "summary": "x"}])
    with pytest.raises(UserError, match="named alike, but differ"):
        read_cases("news")


def test_an_accent_stored_apart_from_its_letter_cuts_no_word():
    write_rows("a.jsonl.gz", [{"document": "a", "summary": "Ma\u0308nner"}])
    assert read_cases("a.jsonl.gz")[0]._replace(output="M\u00e4nner").overlap() == 1


def test_a_model_with_a_chat_template_is_asked_through_it(server, monkeypatch, capsys):
    pretrained()
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level())
    theirs.save_pretrained("theirs")
    plain = hallucination.prompter(SavedModel("theirs"), chat=True)(CASE)
    assert theirs.decode(plain) == f"<|endoftext|>{CASE.prompt()}"
    theirs.chat_template = "User: {{ messages[0].content }}<|im_end|>"
    theirs.save_pretrained("theirs")
    asked = hallucination.prompter(SavedModel("theirs"), chat=True)(CASE)
    assert (theirs.decode(asked[:-1]), asked[-1]) == (f"User: {CASE.request()}", 1)
    assert hallucination.prompter(SavedModel("theirs"), chat=False)(CASE) == plain

    prompts = []
    write_rows("qa.jsonl.gz", [{"context": "Ann did.", "question": "Who?", "answer": "Ann"}])
    monkeypatch.setattr(hallucination, "write", lambda *given: prompts.append(given[2]) or "Ann")
    hallucination.main(["theirs", "--data=qa.jsonl.gz", "--max_new_tokens=2", *server.flags])
    assert theirs.decode(prompts[0]).startswith("User: Ann did.")
    assert "through a chat template: theirs" in capsys.readouterr().out


def test_an_entailment_model_sees_each_claim_with_its_evidence():
    labels = {0: "entailment", 1: "neutral", 2: "contradiction"}
    shape = {
        "num_hidden_layers": 1,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
    }
    config = transformers.BertConfig(**shape, id2label=labels, initializer_range=1.0)
    model = transformers.BertForSequenceClassification(config).eval()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level())
    model.save_pretrained("nli"), tokenizer.save_pretrained("nli")
    pairs = [
        ("Ann sold her old red boat in May. Bob bought it for ten pounds.", "Bob bought a boat."),
        ("It rained all week.", "All week it was dry."),
    ]
    case = CASE._replace(output=" ".join(claim for _, claim in pairs))
    assert judges.claims(case) == pairs
    each = [model(**tokenizer(*pair, return_tensors="pt")).logits.softmax(1) for pair in pairs]
    judge = judges.Entailment("nli", torch.device("cpu"), torch.float32)
    assert judge.score(case) == pytest.approx(min(p[0, 0].item() for p in each))
    transformers.BertConfig().save_pretrained("nli")
    with pytest.raises(UserError, match="no entailment model.*LABEL_0"):
        judges.Entailment("nli", torch.device("cpu"), torch.float32)


def test_the_judge_is_scored_on_documents_that_did_not_set_its_threshold(server, capsys):
    write_rows(
        "labelled.jsonl.gz",
        [
            {"document": f"Story {i}", "summary": f"It is about a {thing}", "faithful": label}
            for i in range(10)
            for thing, label in (("cat", True), ("dog", False), ("unicorn", False))
        ],
    )
    hallucination.main(["--calibrate=labelled.jsonl.gz", *server.flags])
    assert "0.750 (0.75 to 0.75)" in capsys.readouterr().out

    rows = calibration.read_labelled("labelled.jsonl.gz", 10, seed=0)
    assert len({(row.case.source, row.held_out) for row in rows}) == 10
    scores = [0.2 + 0.2 * row.faithful + 0.5 * row.held_out for row in rows]
    found = calibration.calibrate(rows, scores, None)
    assert (found["threshold"], found["balanced accuracy"]) == (pytest.approx(0.3), 0.5)
