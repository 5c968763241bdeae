"""One run on the mock card: two steps, an evaluation and a save, and then a resumed third step."""

import gc
import json
import os
import sys
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache

from tests.rehearsal import card, stand_ins
from xsagpt import train
from xsagpt.benchmark import peers
from xsagpt.configurator import Settings
from xsagpt.kernels import choose
from xsagpt.runs.checkpoint import list_checkpoints, step_of
from xsagpt.settings.arguments import read_arguments
from xsagpt.system.console import SettingError, UserError
from xsagpt.training import memory, run


@dataclass
class Result:
    batch_size: int = 0
    peak: float = 0  # bytes of tensors
    peak_in: str = ""  # the part of train.py that reached it
    estimate: float = 0
    graph_breaks: int = 0
    counts: list[int] = field(default_factory=list)  # of one step: see `counted`
    seconds: float = 0  # of CPU time
    faults: list[str] = field(default_factory=list)


@contextmanager
def counted(state, result):
    """Launches, waits for the card, collectives, and bytes asked of torch's allocator."""

    def so_far():
        allocated = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
        return state.launches, state.waits, state.collectives, allocated

    before = so_far()
    yield
    result.counts = [new - old for old, new in zip(before, so_far(), strict=True)]


def watch_steps(state, result):
    """Returns a list that gets the settings and the world of each step."""
    train_step, steps = train.train_step, []

    def step(parts, tokens, number, s, world, *rest):
        graphs = counters["stats"]["unique_graphs"]
        # The first step of a launch also lays out DDP's buckets.
        with counted(state, result) if number == 1 else nullcontext():
            row = train_step(parts, tokens, number, s, world, *rest)
        if number > 0 and counters["stats"]["unique_graphs"] > graphs:
            result.faults.append(
                f"step {number + 1} compiled again. TORCH_LOGS=recompiles says why."
            )
        steps.append((s, world))
        return row

    train.train_step = step
    return steps


def watch_peak(result, left_over):
    """Of each launch's own tensors: a real run resumes in a new process."""

    def watched(function, name):
        def call(*arguments, **options):
            value = function(*arguments, **options)
            if (peak := torch.cuda.max_memory_allocated() - left_over[-1]) > result.peak:
                result.peak, result.peak_in = peak, name
            return value

        return call

    run.warm_up = watched(run.warm_up, "starting")
    train.train_step = watched(train.train_step, "a step")
    train.evaluate = watched(train.evaluate, "evaluating")
    train.train = watched(train.train, "saving")


def watch_fallbacks(result):
    """Where a kernel does not compile or fit, a real run takes a slower path, with a notice."""
    say = choose.notice

    def notice(message, *rest):
        if not isinstance(sys.exception(), choose.Unsuited):
            result.faults.append(f"{traceback.format_exc()}\n{message}")
        say(message, *rest)

    choose.notice = notice


def kernels_with_atomics():
    sources = {Path(module.__file__) for module in PyCodeCache.modules}
    return sorted(str(path) for path in sources if "tl.atomic_add(" in path.read_text())


def launch_twice(arguments, folder, left_over):
    """`left_over` gets the bytes that each launch has not given back, workspaces aside."""
    given = vars(Settings) | read_arguments(Settings, arguments, None)
    rows = max(given["batch_size"], given["larger_batch_size"] or 0)
    tokens = rows * given["block_size"]
    short = [f"--out_dir={folder}", f"--eval_tokens={tokens}", f"--final_eval_tokens={tokens}"]
    short += ["--wandb_log=False", "--lr_decay_iters=3"]
    for steps in (2, 3):
        status = train.main([*arguments, *short, "--device=cuda", f"--max_iters={steps}"])
        if status or steps not in map(step_of, list_checkpoints(folder)):
            raise UserError(f"train.py ended with status {status}, and did not save step {steps}")
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        left_over.append(max(0, torch.cuda.memory_allocated() - memory.WORKSPACES))


def step_nanogpt(case, state, result):
    """The step that bench.py times."""
    s = Settings(**read_arguments(Settings, [*case.arguments, "--device=cuda"], None)).resolved()
    step = peers.nanogpt(s, case.nanogpt)
    step()  # it compiles
    with counted(state, result):
        step()
    result.batch_size, result.peak = s.batch_size, torch.cuda.max_memory_allocated()


def rehearse(case, folder, result):
    state = card.insert(card.CARDS[case.card])
    stand_ins.no_cudnn()
    stand_ins.no_tuning()
    stand_ins.no_second_try()
    stand_ins.no_large_draws()
    stand_ins.traced_once()
    stand_ins.large_gradients()
    stand_ins.finite_weights(state)
    stand_ins.hollow_checkpoints()
    if case.ranks > 1:
        stand_ins.first_of(case.ranks)
    if case.nanogpt:
        step_nanogpt(case, state, result)
        return
    watch_fallbacks(result)
    steps = watch_steps(state, result)
    watch_peak(result, left_over := [0])

    launch_twice(case.arguments, folder / "run", left_over)

    if len(steps) != 3:
        result.faults.append(f"the two launches took {len(steps)} steps, so the second began anew")
    s, world = steps[0]
    result.batch_size, result.graph_breaks = s.batch_size, len(counters["graph_break"])
    parts = memory.estimate(s, "cuda", world.dtype, world.size)
    result.estimate = sum(parts.values()) - parts["CUDA"]  # as the dry run prints it
    if result.estimate < result.peak:
        result.faults.append(
            f"{result.peak_in} takes {result.peak / 1e9:.2f} GB, but the dry run estimates only "
            f"{memory.describe(parts)}"
        )
    if s.deterministic and (files := kernels_with_atomics()):
        result.faults.append(f"deterministic=True, but {files[0]} adds in no fixed order")


def play(case, folder, environment):
    """In a process of its own. Leaves log.txt and result.json in the folder."""
    os.environ.update(environment)
    log = os.open(folder / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    result = Result()
    try:
        rehearse(case, folder, result)
    except (UserError, SettingError) as error:
        result.faults.append(f"error: {error}")
    except Exception:
        result.faults.append(traceback.format_exc())
    result.seconds = sum(os.times()[:4])
    (folder / "result.json").write_text(json.dumps(asdict(result)))
