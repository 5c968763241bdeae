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

from xsagpt.measure import intervals
from xsagpt.measure.calibration import calibrate, read_labelled
from xsagpt.measure.faithfulness import SENTENCE_END, Case, read_cases
from xsagpt.measure.generate import generate
from xsagpt.measure.judges import Endpoint, Entailment
from xsagpt.measure.runner import Options, Runner, keep_with_run, print_rows, require
from xsagpt.model import GPT
from xsagpt.system import cli
from xsagpt.system.console import UserError, notice, progress
from xsagpt.system.files import digest, read_json, save_json
from xsagpt.tokens.tokenizer import Tokenizer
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


def prompter(source: SavedModel, chat: bool) -> Prompter:
    """Only someone else's model can have come with a chat template."""
    if chat and source.codec.file and not source.checkpoint:
        require("transformers", "hf", "--chat=False gives plain prompts.")
        from transformers import PreTrainedTokenizerFast

        theirs = PreTrainedTokenizerFast.from_pretrained(str(source.folder))
        if theirs.chat_template:
            source.conditions["chat"] = True
            return lambda case: theirs.apply_chat_template(
                [{"role": "user", "content": case.request()}],
                add_generation_prompt=True,
                enable_thinking=False,  # which Qwen3's template reads
                return_dict=False,
            )
    return lambda case: [source.codec.eot, *source.codec.encode(case.prompt()).tolist()]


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

    def __init__(self, s: HallucinationOptions, device: torch.device) -> None:
        self.judge = (
            Endpoint(s.judge, s.judge_model, s.judge_temperature)
            if s.judge_model
            else Entailment(s.judge, device, getattr(torch, s.dtype))
        )
        self.path = s.outputs
        self.stored: dict[str, Any] = {"format": FORMAT, "labels": "model-labelled"}
        self.stored |= {"judge": self.judge.name, "finished": False}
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
    print_rows([{"judge": judge, "balanced accuracy": accuracy} | others])
    print(
        f"On {found['outputs']} outputs of {found['documents']} documents that did not set the "
        "threshold, with a 95% interval over documents. Chance is 0.5."
    )


def hits(rows: Rows) -> dict[str, list[float]]:
    return {
        "supported": [row["supported"] for row in rows],
        "supported and not copied": [row["supported"] and not row["copied"] for row in rows],
    }


def summary(label: str, data: str, rows: Rows, baseline: Rows) -> dict[str, Any]:
    line = {"data": data, "examples": len(rows), "model": label}
    for name, values in hits(rows).items():
        gain = "" if rows is baseline else intervals.share_gain(values, hits(baseline)[name])
        line |= {name: intervals.share(values), f"gain in {name}": gain}
    for name in ("empty", "copied", "overlap"):
        line[name] = f"{100 * fmean(row[name] for row in rows):.0f}"
    return line


def main(argv: Sequence[str]) -> None:
    run = Runner(HallucinationOptions, argv, __doc__)
    s, sources = run.s, run.sources
    if sources and not s.data:
        raise UserError("name the examples for these models with --data=FOLDER. See --help.")
    prompters = {source: prompter(source, s.chat) for source in sources.values()}
    cases = draw([*prompters.values()], run.length(s.length), s) if sources else {}
    labelled = read_labelled(s.calibrate, s.samples, s.seed) if s.calibrate else []
    rulings = Rulings(s, run.device)
    threshold = s.threshold or THRESHOLDS.get(s.judge, 0.5)
    chatting = [label for label, source in sources.items() if "chat" in source.conditions]

    def measure(model: GPT, source: SavedModel) -> dict[str, Rows]:
        tokenizer, prompt = source.codec, prompters[source]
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
            kept = {f"{data} {k} (model-labelled)": 100 * fmean(v) for k, v in hits(own).items()}
            keep_with_run(source, "hallucination", {"scores": kept, "rows": own})
    if results:
        first = next(iter(results.values()))
        print_rows([summary(m, d, results[m][d], first[d]) for d in cases for m in results])
        print("In %, with 95% intervals over examples. Gains are on the first model.")
        print("Overlap is with the reference. A copy passes cheaply, and an empty output fails.")
        print(f"Model-labelled, by {rulings.judge.name}, at a threshold of {threshold:.3g}.")
    if chatting:
        print(f"Asked through a chat template: {', '.join(chatting)}.")


if __name__ == "__main__":
    cli.run(main)
