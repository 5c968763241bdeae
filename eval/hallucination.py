"""Whether greedy summaries and answers keep to their source (Differential Transformer).

python eval/hallucination.py out/sa out/diff --data=xsum,hotpotqa
python eval/hallucination.py --calibrate=summeval

Rows hold `document` and `summary`, or `context`, `question` and `answer`. A model judges.
"""

import bisect
import importlib.util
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
from xsagpt.arguments import read_model_arguments
from xsagpt.console import UserError, notice, progress, table
from xsagpt.device import choose_device
from xsagpt.files import digest, read_json, save_json
from xsagpt.generate import generate
from xsagpt.measure import intervals, models
from xsagpt.measure.calibration import calibrate, read_labelled
from xsagpt.measure.faithfulness import SENTENCE_END, Case, read_cases
from xsagpt.measure.judges import Endpoint, Entailment, Judge
from xsagpt.model import GPT
from xsagpt.overwriting import check_outputs
from xsagpt.tokenizer import Tokenizer
from xsagpt.weights.load import SavedModel

FORMAT = 1  # of the file of outputs and rulings
BART = "facebook/bart-large-mnli"
THRESHOLDS = {BART: 0.855}  # from --calibrate on SummEval
FEWEST_WORDS = 10  # of a source that is cut to fit
Prompter = Callable[[Case], list[int]]
Rows = list[dict[str, Any]]  # an example each


@dataclass(kw_only=True)
class HallucinationOptions(models.Options):
    data: tuple[str, ...] | None = None  # files, or folders with a test.jsonl
    samples: int = 100  # examples of each; for calibrate, documents
    length: int | None = None  # tokens of prompt and output; None: block_size, up to 1,024
    max_new_tokens: int = 64  # of an output, which also ends with its first line
    chat: bool = False  # ask a model that has a chat template through it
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
    if not importlib.util.find_spec("transformers"):
        raise UserError("chat=True needs transformers: pip install 'xsagpt[hf]'")
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast.from_pretrained(str(Path(source.name).expanduser()))
    return theirs if theirs.chat_template else None


def prompter(source: SavedModel, chat: bool) -> Prompter:
    if chat and (theirs := chat_tokenizer(source)) is not None:
        return lambda case: theirs.apply_chat_template(
            [{"role": "user", "content": case.request()}],
            add_generation_prompt=True,
            enable_thinking=False,  # which Qwen3's template reads
            return_dict=False,
        )
    if chat:
        notice(f"{source.name} has no chat template, so it gets the plain prompts")
    tokenizer = Tokenizer(source.tokenizer)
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


def draw(
    sources: dict[str, SavedModel], prompters: list[Prompter], s: HallucinationOptions
) -> dict[str, list[Case]]:
    """The same cases for every model, by the name of their data."""
    length = models.context(sources, s.length)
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
    """Saved with the outputs, so that a command which was cut short does not pay for them again."""

    def __init__(self, judge: Judge, s: HallucinationOptions) -> None:
        self.judge, self.path = judge, s.outputs
        self.stored: dict[str, Any] = {"format": FORMAT, "labels": "model-labelled"}
        self.stored |= {"judge": judge.name, "finished": False}
        self.who = [s.judge, s.judge_model, s.dtype, *s.sampling()]
        earlier = read_json(Path(s.outputs).expanduser())
        same_format = earlier.get("format") == FORMAT
        self.scores: dict[str, float] = earlier.get("unfinished", {}) if same_format else {}

    def score(self, case: Case) -> float:
        if case.is_empty():
            return 0.0
        if (key := digest([self.who, case])) not in self.scores:
            self.scores[key] = self.judge.score(case)
        return self.scores[key]

    def save(self) -> None:
        unfinished = {} if self.stored["finished"] else {"unfinished": self.scores}
        save_json(self.path, self.stored | unfinished)


def open_judge(s: HallucinationOptions) -> Judge:
    if s.judge_model:
        return Endpoint(s.judge, s.judge_model, s.judge_temperature)
    if not (s.threshold or s.calibrate or s.judge in THRESHOLDS):
        notice(f"{s.judge} has no threshold of its own, so 0.5 is used. --calibrate finds one.")
    return Entailment(s.judge, choose_device(s.device), getattr(torch, s.dtype))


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


def show(results: dict[str, dict[str, Rows]], judge: str) -> None:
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
    print(
        f"In %, with 95% intervals over examples. Model-labelled, by {judge}.", *remarks, sep="\n"
    )


def main(argv: Sequence[str]) -> None:
    names, s = read_model_arguments(HallucinationOptions, argv, __doc__)
    if (names := [name for name in names if name]) and not s.data:
        raise UserError("name the examples for these models with --data=FOLDER. See --help.")
    check_outputs(names, s)
    sources = models.open_sources(names, s) if names else {}
    prompters = {source: prompter(source, s.chat) for source in sources.values()}
    cases = draw(sources, [*prompters.values()], s) if sources else {}
    labelled = read_labelled(s.calibrate, s.samples, s.seed) if s.calibrate else []
    rulings = Rulings(open_judge(s), s)
    threshold = s.threshold or THRESHOLDS.get(s.judge, 0.5)
    results: dict[str, dict[str, Rows]] = {}

    def measure(model: GPT, source: SavedModel) -> dict[str, Rows]:
        tokenizer, prompt = Tokenizer(source.tokenizer), prompters[source]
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
        results = models.each(sources, s, measure)
        rulings.stored |= {"threshold": threshold, "models": results}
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
            models.keep_with_run(source, "hallucination", {"scores": scores_of_run, "rows": own})
    if results:
        show(results, rulings.judge.name)


if __name__ == "__main__":
    cli.run(main)
