"""Whether greedy summaries and answers keep to their source (Differential Transformer).

python eval/hallucination.py out/sa out/diff --data=xsum,hotpotqa
python eval/hallucination.py --calibrate=summeval

Rows hold `document` and `summary`, or `context`, `question` and `answer`. A model judges.
"""

import bisect
import random
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

from xsagpt import cli
from xsagpt.console import UserError, notice, progress, table
from xsagpt.files import digest, read_json, save_json
from xsagpt.generate import generate
from xsagpt.measure import intervals
from xsagpt.measure.calibration import calibrate, read_labelled
from xsagpt.measure.faithfulness import SENTENCE_END, Case, read_cases
from xsagpt.measure.judges import Endpoint, Entailment, Judge
from xsagpt.measure.runner import Options, Runner, keep_with_run, require
from xsagpt.measure.text import tokenizer_of
from xsagpt.model import GPT
from xsagpt.tokenizer import Tokenizer
from xsagpt.weights.load import SavedModel

FORMAT = 1  # of the file of outputs and rulings
BART = "facebook/bart-large-mnli"
THRESHOLDS = {BART: 0.855}  # from --calibrate on SummEval
FEWEST_WORDS = 10  # of a source that is cut to fit
Prompter = Callable[[Case], list[int]]
Rows = list[dict[str, Any]]  # an example each


@dataclass(kw_only=True)
class HallucinationOptions(Options):
    data: tuple[str, ...] | None = None  # files, or folders with a test.jsonl
    samples: int = 100  # examples of each; for calibrate, documents
    length: int | None = None  # tokens of prompt and output; None: block_size, up to 1,024
    max_new_tokens: int = 64  # of an output, which also ends with its first line
    chat: bool = True  # ask a model that has a chat template through it
    seed: int = 0  # of the examples
    judge: str = BART  # an entailment model, or the URL of an OpenAI-compatible endpoint
    judge_model: str | None = None  # the model to ask for at that URL
    judge_temperature: float | None = 0.0  # sent to that URL; None: for a model that allows none
    threshold: float | None = None  # the least score that passes; None: the judge's own
    calibrate: str | None = None  # outputs with a `faithful` column: judge the judge on them first
    outputs: str = "out/eval/hallucination.json"  # where outputs and rulings go

    def models(self) -> list[str]:
        return [""] if self.calibrate and not self.data else []  # the judge alone needs none

    def sampling(self) -> list[float | None]:
        """For the names of stored rulings. Those at the default temperature do not mention it."""
        return [] if self.judge_temperature == 0 else [self.judge_temperature]

    def check(self) -> None:
        super().check()
        if not (self.data or self.calibrate):
            raise ValueError("name the examples with --data=FOLDER. See --help.")
        if self.judge.startswith(("http://", "https://")) != bool(self.judge_model):
            raise ValueError("an endpoint needs both --judge=http://… and --judge_model=NAME")
        if self.judge_temperature != 0 and not self.judge_model:
            raise ValueError("judge_temperature is for an endpoint: a local judge does not sample")
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise ValueError(f"threshold={self.threshold} must lie between 0 and 1")


def chat_tokenizer(source: SavedModel) -> Any:
    """transformers' tokenizer, if the model came with a chat template."""
    if source.checkpoint or not source.tokenizer.startswith("json:"):
        return None
    require("transformers", "hf", "--chat=False gives plain prompts.")
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast.from_pretrained(str(Path(source.name).expanduser()))
    return theirs if theirs.chat_template else None


def prompter(source: SavedModel, chat: bool) -> Prompter:
    if chat and (theirs := chat_tokenizer(source)) is not None:
        source.conditions["chat"] = True
        return lambda case: theirs.apply_chat_template(
            [{"role": "user", "content": case.request()}],
            add_generation_prompt=True,
            enable_thinking=False,  # which Qwen3's template reads
            return_dict=False,
        )
    tokenizer = tokenizer_of(source)
    return lambda case: [tokenizer.eot, *tokenizer.encode(case.prompt()).tolist()]


def fitted(case: Case, prompters: list[Prompter], room: int) -> Case:
    """With as much of its source as every model has room for. The judge sees no more."""

    def too_long(end: int) -> bool:
        cut = case._replace(source=case.source[:end])
        return any(len(prompt(cut)) > room for prompt in prompters)

    if not too_long(len(case.source)):
        return case
    ends = [match.end() for match in re.finditer(r"\S{1,20}", case.source)]
    fitting = bisect.bisect(ends, False, key=too_long)
    if fitting < FEWEST_WORDS:
        raise UserError(
            f"a prompt of {room} tokens has no room for the source. Lower max_new_tokens, or "
            "measure a model with a longer block_size."
        )
    return case._replace(source=case.source[: ends[fitting - 1]])


def draw(prompters: list[Prompter], length: int, s: HallucinationOptions) -> dict[str, list[Case]]:
    """The same cases for every model, by the name of their data."""
    room = (s.length or min(length, 1024)) - s.max_new_tokens
    drawn, names = {}, list(dict.fromkeys(s.data or ()))
    short = [Path(name).absolute().name for name in names]
    for name, label in zip(names, short if len({*short}) == len(short) else names, strict=True):
        whole = read_cases(name)
        random.Random(s.seed).shuffle(whole)
        drawn[label] = [fitted(case, prompters, room) for case in whole[: s.samples]]
        if cut := sum(a != b for a, b in zip(drawn[label], whole, strict=False)):
            notice(f"{label}: {cut} source(s) lost their end, to fit a prompt of {room} tokens")
    return drawn


def write(model: GPT, tokenizer: Tokenizer, prompt: list[int], limit: int) -> str:
    """The first line. If the limit cuts its last sentence short, the others."""
    idx = torch.tensor([prompt], device=model.lm_head.weight.device)
    new, text = [], ""
    for token in map(int, generate(model, idx, limit, temperature=0)):
        if token in tokenizer.ends:
            return text.strip()
        new.append(token)
        text, line_end, _ = tokenizer.decode(new).lstrip().partition("\n")
        if line_end:
            return text.strip()
    starts = [match.start() for match in SENTENCE_END.finditer(text + " A")]
    return text[: max(starts, default=len(text))].strip()


class Rulings:
    """The file of outputs and rulings. A later command adds to it, and pays for no ruling twice."""

    def __init__(self, judge: Judge, s: HallucinationOptions) -> None:
        self.judge, self.path = judge, s.outputs
        self.stored: dict[str, Any] = {"format": FORMAT, "labels": "model-labelled"}
        self.stored |= {"judge": judge.name, "finished": False}
        files = sorted(Path(s.judge).expanduser().glob("*"))  # a judge in a folder may be retrained
        self.who = [s.judge, s.judge_model, s.dtype, *s.sampling()]
        self.who += [file.stat().st_mtime_ns for file in files]
        last = read_json(Path(s.outputs).expanduser())
        self.scores: dict[str, float] = last.pop("unfinished", {}) | last.pop("scores", {})
        self.earlier: list[dict[str, Any]] = last.pop("earlier", [])
        if last.get("finished") and last not in self.earlier:
            self.earlier.append(last)

    def score(self, case: Case) -> float:
        if case.is_empty():
            return 0.0
        if (key := digest([self.who, case])) not in self.scores:
            self.scores[key] = self.judge.score(case)
        return self.scores[key]

    def save(self) -> None:
        earlier = [other for other in self.earlier if other != self.stored]
        save_json(self.path, self.stored | {"scores": self.scores, "earlier": earlier})


def show_calibration(found: dict[str, Any], judge: str) -> None:
    low, high = found["interval"]
    accuracy = f"{found['balanced accuracy']:.3f} ({low:.2f} to {high:.2f})"
    others = {k: f"{found[k]:.3f}" for k in ("faithful passed", "unfaithful caught", "threshold")}
    print(table(["judge", "balanced accuracy", *others], [[judge, accuracy, *others.values()]]))
    print(
        f"On {found['outputs']} outputs of {found['documents']} documents that did not set the "
        "threshold, with a 95% interval over documents. Chance is 0.5."
    )


def hits(rows: Rows) -> dict[str, list[float]]:
    return {
        "supported": [row["supported"] for row in rows],
        "supported and not copied": [row["supported"] and not row["copied"] for row in rows],
        **{name: [row[name] for row in rows] for name in ("empty", "copied", "overlap")},
    }


def show(results: dict[str, dict[str, Rows]], footnote: str) -> None:
    lines, remarks, first = [], [], next(iter(results))
    for data in results[first]:
        found = {label: hits(result[data]) for label, result in results.items()}
        for label, own in found.items():
            line = [data, len(own["empty"]), label]
            for name in ("supported", "supported and not copied"):
                line.append(intervals.share(own[name]))
                line += [intervals.share_gain(own[name], found[first][name])] * (len(found) > 1)
            lines.append(
                line + [f"{100 * fmean(own[k]):.0f}" for k in ("empty", "copied", "overlap")]
            )
            if (copied := fmean(own["copied"])) >= 0.2:
                remarks.append(f"{label} copies in {copied:.0%} of {data}, which passes cheaply.")
            if (empty := fmean(own["empty"])) >= 0.2:
                remarks.append(f"{label} says nothing in {empty:.0%} of {data}, which fails.")
    gain = [f"against {first}"] * (len(results) > 1)
    header = ["data", "examples", "model", "supported", *gain, "and not copied", *gain]
    print(table([*header, "empty", "copied", "overlap with reference"], lines))
    print(f"In %, with 95% intervals over examples. {footnote}", *remarks, sep="\n")


def main(argv: Sequence[str]) -> None:
    run = Runner(HallucinationOptions, argv, __doc__)
    s, sources = run.s, run.sources
    if sources and not s.data:
        raise UserError("name the examples for these models with --data=FOLDER. See --help.")
    prompters = {source: prompter(source, s.chat) for source in sources.values()}
    cases = draw([*prompters.values()], run.length(s.length), s) if sources else {}
    labelled = read_labelled(s.calibrate, s.samples, s.seed) if s.calibrate else []
    if s.judge_model:
        rulings = Rulings(Endpoint(s.judge, s.judge_model, s.judge_temperature), s)
    else:
        rulings = Rulings(Entailment(s.judge, run.device, getattr(torch, s.dtype)), s)
    threshold = s.threshold or THRESHOLDS.get(s.judge, 0.5)
    chatting = [label for label, source in sources.items() if "chat" in source.conditions]

    def measure(model: GPT, source: SavedModel) -> dict[str, Rows]:
        tokenizer, prompt = tokenizer_of(source), prompters[source]
        return {
            data: [
                case._asdict() | {"output": write(model, tokenizer, prompt(case), s.max_new_tokens)}
                for case in progress(own, f"writing for {data}")
            ]
            for data, own in cases.items()
        }

    try:
        if labelled:
            scores = [rulings.score(row.case) for row in progress(labelled, "judging the judge")]
            found = rulings.stored["calibration"] = calibrate(labelled, scores, s.threshold)
            found["rulings"] = [
                row.case._asdict()
                | {"faithful": row.faithful, "held_out": row.held_out, "score": x}
                for row, x in zip(labelled, scores, strict=True)
            ]
            threshold = found["threshold"]
            show_calibration(found, rulings.judge.name)
        results = run.each(measure, as_json=None)
        rulings.stored |= {"threshold": threshold, "chat": chatting, "models": results}
        rulings.save()
        rows = [row for result in results.values() for own in result.values() for row in own]
        for row in progress(rows, "judging"):
            score = rulings.score(case := Case(**row))
            row |= {"score": score, "supported": score >= threshold, "empty": case.is_empty()}
            row |= {"copied": case.is_copied(), "overlap": case.overlap()}
        rulings.stored["finished"] = True
    finally:
        rulings.save()
        print(f"outputs and rulings: {s.outputs}", file=sys.stderr)
    save_json(s.json, rulings.stored)
    for label, source in sources.items():
        for data, own in results[label].items():
            how = [cases[data], s.max_new_tokens, rulings.judge.name, threshold, *s.sampling()]
            source.conditions["examples and judge"] = digest(how)
            scores_of_run = {
                f"{data} {name} (model-labelled)": 100 * fmean(values)
                for name, values in hits(own).items()
                if name.startswith("supported")
            }
            keep_with_run(source, "hallucination", {"scores": scores_of_run, "rows": own})
    if results:
        footnote = f"Model-labelled, by {rulings.judge.name}, at a threshold of {threshold:.3g}."
        footnote += f" Asked through a chat template: {', '.join(chatting)}." * bool(chatting)
        show(results, footnote)


if __name__ == "__main__":
    cli.run(main)
