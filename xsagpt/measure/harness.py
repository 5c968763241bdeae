"""Our model behind lm-evaluation-harness's interface. Needs the `eval` extra."""

import inspect
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import torch
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.api.task import Task
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from xsagpt.corpus.hub import quiet_datasets
from xsagpt.measure.examples import Placed, read_split
from xsagpt.measure.generate import generate
from xsagpt.measure.scoring import loglikelihoods
from xsagpt.model import GPT
from xsagpt.settings.arguments import nearest
from xsagpt.system.console import UserError, notice, progress, waiting
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.weights.load import SavedModel


class Harnessed(TemplateLM):
    def __init__(self, model: GPT, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.model, self.codec, self.truncated = model, tokenizer, 0
        self.distortions: dict[str, str] = {}  # by task: how the tokenizer fails its text

    @property
    def eot_token_id(self) -> int:
        """What stands in for an empty context: as in lm-eval, bos_token or else eos_token."""
        ids = self.codec.roles.bos, self.codec.roles.eos, self.codec.eot
        return next(i for i in ids if i is not None and i < self.codec.vocab_size)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        start = [] if add_special_tokens is False else self.codec.start
        return start + self.codec.encode(string).tolist()

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        before, answer = super()._encode_pair(context, continuation)
        return before or [self.eot_token_id], answer  # a context of nothing but spaces

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        results, truncated = loglikelihoods(self.model, [request[1:] for request in requests])
        self.truncated += truncated
        return results

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        """A tokenizer that begins a text with <s> gets a second before it, as in lm-eval."""
        for task in dict.fromkeys(request.task_name for request in requests):
            if how := self.codec.distortion(r.args[0] for r in requests if r.task_name == task):
                self.distortions[task] = how
        size, first = self.model.config.block_size, self.eot_token_id
        texts = [
            list(map(make_disjoint_window, get_rolling_token_windows(ids, first, size, 1)))
            for ids in (self.tok_encode(request.args[0]) for request in requests)
        ]
        scores = iter(loglikelihoods(self.model, [pair for text in texts for pair in text])[0])
        return [sum(next(scores)[0] for _ in text) for text in texts]

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        return [self.complete(*request.args) for request in progress(requests, "generating")]

    def complete(self, context: str, options: dict[str, Any]) -> str:
        options, size = normalize_gen_kwargs(options), self.model.config.block_size
        limit, stops = options["max_gen_toks"], [stop for stop in options["until"] if stop]
        nucleus = options["do_sample"] and options.get("top_p", 1) < 1
        if nucleus or options.get("num_beams", 1) > 1:
            raise UserError("this task asks for top_p or beams, which xsagpt does not have")
        # As lm-eval's hf back end does. Where it would give up, the window slides instead.
        ids, room = self.tok_encode(context) or [self.eot_token_id], size - limit
        room = room if room > 0 else size
        self.truncated += len(ids) > room or limit >= size
        idx, new = torch.tensor([ids[-room:]], device=self.model.lm_head.weight.device), []
        for token in generate(
            self.model, idx, limit, options.get("temperature", 0), options.get("top_k", 0)
        ):
            if int(token) in self.codec.ends:
                break
            new.append(int(token))
            if any(stop in self.codec.decode(new) for stop in stops):
                break
        text = self.codec.decode(new, special=False)
        for stop in stops:
            text = text.partition(stop)[0]
        return text


def definition(config: dict[str, Any]) -> str:
    """The templates and the code by which a task reads its rows."""
    readers = (value for key, value in config.items() if key.startswith(("doc_to", "process_")))
    return "\n".join(
        Path(inspect.getfile(reader)).read_text() if inspect.isfunction(reader) else str(reader)
        for reader in readers
    )


def check_fields(rows: list[Placed], definition: str) -> None:
    """A template would print a null or missing field as "None"."""
    filled = [(where, dict(leaves(row))) for where, row in rows]
    fields = {field for _, row in filled for field in row}
    words = set(re.findall(r"\w+", definition))
    used = sorted(field for field in fields if field and words.issuperset(field))
    for where, row in filled:
        for field in used:
            if not row.get(field):
                raise UserError(
                    f"{where}: {'.'.join(field)} is null or missing, but the task reads it"
                )


def leaves(value: Any, field: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Each field at any depth, and whether it is free of nulls."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*field, key))
    yield field, value is not None and not (isinstance(value, list) and None in value)


def as_dataset(rows: list[Placed], definition: str) -> datasets.Dataset:
    """`datasets`' own reader of JSON would turn a text such as 2024-01-02 into a time."""
    check_fields(rows, definition)
    columns = {}
    for key in dict.fromkeys(key for _, row in rows for key in row):
        try:
            columns[key] = pa.array([row.get(key) for _, row in rows])
        except (pa.ArrowException, UnicodeError, OverflowError) as error:
            if key in re.findall(r"\w+", definition):
                raise UserError(
                    f"from {rows[0][0]} on, the values of {key} are not all of one type, or not "
                    f"valid ({error})"
                ) from None
    return datasets.Dataset(pa.table(columns))


def with_local_data(entry: Any, folder: str) -> dict[str, Any]:
    """The task's own definition, but for where its data lies."""
    own, config = Path(folder).expanduser() / entry.name, load_yaml(entry.yaml_path)
    if not (splits := sorted({path.name.split(".")[0] for path in own.glob("[!.]*.jsonl*")})):
        raise UserError(f"task_data has no {own}/<split>.jsonl.gz")
    data = {split: as_dataset(read_split(own, split), definition(config)) for split in splits}

    def local_data(**_: Any) -> datasets.DatasetDict:
        return datasets.DatasetDict(data)

    # For such a function, lm-eval advises flags of its own command.
    logging.getLogger("lm_eval.api.task").addFilter(lambda r: "--metadata" not in str(r.msg))
    return config | {"custom_dataset": local_data, "dataset_path": str(own)}


def check_answers(task: Any) -> None:
    """lm-eval counts an example as wrong if its answer, such as "0" for 0, names no choice."""
    if task.OUTPUT_TYPE != "multiple_choice" or task.config.process_results:
        return
    for number, doc in enumerate(task.eval_docs, 1):
        choices = task.doc_to_choice(doc)
        gold = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
        for answer in gold if isinstance(gold, list) else [gold]:
            if answer not in (range(len(choices)) if isinstance(answer, int) else choices):
                raise UserError(
                    f"example {number} of {task.task_name} has the answer {answer!r}, which is "
                    f"neither one of its choices nor an integer from 0 to {len(choices) - 1}"
                )


@waiting("loading the tasks")
def load_tasks(names: list[str], task_data: str | None) -> tuple[Any, list[Any]]:
    """(lm-eval's task manager, the tasks and groups with their data loaded)"""
    quiet_datasets()
    files = [name for name in names if name.endswith(".yaml") and Path(name).is_file()]
    manager, ready = TaskManager(include_defaults=files != names), list[Any]()
    for name in (name for name in names if name not in files):
        if name not in manager.all_tasks:
            raise UserError(f"lm-eval has no task {name}.{nearest(name, manager.all_tasks)}")
        if task_data and name not in manager.all_subtasks:
            raise UserError(f"{name} is a group; with task_data, name its tasks one by one")
    for name in names:
        spec: Any = name
        if task_data and name not in files:
            spec = with_local_data(manager.task_index[name], task_data)
        own_data = task_data or name in files
        try:
            loaded = manager.load([spec])
        except Exception as error:  # from datasets, the hub, or the task's own code
            reason = " ".join(f"{type(error).__name__}: {error.__cause__ or error}".split())[:300]
            hint = "" if own_data else " With no network, give --task_data=DIR."
            if own_data and isinstance(error, IndexError):  # lm-eval tries the first example
                hint = " Does the answer of its first example name one of the choices, from 0?"
            raise UserError(f"the data of {name} could not be loaded ({reason}).{hint}") from None
        for task in loaded["tasks"].values() if own_data else ():
            check_answers(task)
        ready += [loaded["groups"][name]] if name in loaded["groups"] else loaded["tasks"].values()
    return manager, ready


def data_files(tasks: list[Any]) -> list[str]:
    """The files or globs that the tasks' own definitions name."""
    found: list[str] = []
    for task in (task for task in tasks if isinstance(task, Task)):  # and not a group
        named = (task.config.dataset_kwargs or {}).get("data_files") or []
        for names in named.values() if isinstance(named, dict) else [named]:
            found += [names] if isinstance(names, str) else names
    return found


def evaluate(
    model: GPT, source: SavedModel, manager: Any, tasks: list[Any], **options: Any
) -> dict[str, Any]:
    """lm-eval's result. `options` are those of its simple_evaluate."""
    lm = Harnessed(model, source.codec)
    with redirect_stdout(sys.stderr):  # standard output is for the table
        result = simple_evaluate(lm, tasks=tasks, task_manager=manager, **options)
    result["config"] |= {"model": source.name, "truncated_requests": lm.truncated}
    if lm.truncated:
        notice(f"{source.name}: {lm.truncated:,} request(s) lost their start to fit block_size")
    # Text that a tokenizer loses costs nothing, so scores per byte or word would flatter it.
    per_text, found = ("bits_per_byte", "byte_perplexity", "word_perplexity"), result["results"]
    for task, how in lm.distortions.items():
        notice(f"{source.name}: {how} of {task}, so it has no bits per byte or perplexities")
        found[task] = {k: v for k, v in found[task].items() if not k.startswith(per_text)}
    return result
