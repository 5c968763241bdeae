"""All that surrounds train.py's loop: the checks, the folder, the data, the log and the saving."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from xsagpt.checks.check import check_before_training
from xsagpt.configurator import Settings
from xsagpt.corpus.batches import Position
from xsagpt.model import GPT
from xsagpt.parallel.world import World
from xsagpt.runs import checkpoint, outcome
from xsagpt.runs.checkpoint import Progress
from xsagpt.runs.folder import begin, claim, training_in
from xsagpt.runs.record import OWN_INIT, Record
from xsagpt.runs.resume import check_steps_left
from xsagpt.runs.saving import Saver
from xsagpt.settings.plugins import network_for
from xsagpt.system.console import UserError, waiting
from xsagpt.tasks.choose import open_data, task_of
from xsagpt.tasks.task import Task
from xsagpt.training import memory
from xsagpt.training.check_optimizer import check_optimizer
from xsagpt.training.compile import backends_for, parallelise, warm_up
from xsagpt.training.groups import Combined, kinds_of, make_optimizer
from xsagpt.training.lockstep import Lockstep
from xsagpt.training.metrics import Metrics
from xsagpt.training.stopping import Stop


class Parts(NamedTuple):
    model: GPT
    net: nn.Module  # the model as a step calls it: compiled, and under DDP or FSDP
    optimizer: Combined  # Muon and AdamW as one, with their schedule
    scaler: torch.amp.GradScaler  # does nothing unless dtype is float16


class Run(NamedTuple):
    task: Task
    parts: Parts
    progress: Progress  # the step, and the place in the data
    record: Record | None  # its config.json, if it was launched before
    resumed: Path | None  # the checkpoint that it goes on from
    doubt: str  # why the model check could not judge the network; empty if it could


def build(
    s: Settings,
    world: World,
    fill: Callable[[GPT], None] | None = None,
    resumed: Path | None = None,
) -> Parts:
    config = s.model_config()
    backends = backends_for(config, s, world)
    with world.device:
        model = network_for(config)(config, s.seed, backends)
    if fill:  # with trained weights, before they are sharded
        fill(model)
    net = parallelise(model, s, world)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    kinds = kinds_of(model, s) | (checkpoint.kinds_in(resumed) if resumed else {})
    everyone = torch.distributed.group.WORLD if world.size > 1 else None
    return Parts(model, net, make_optimizer(model, s, kinds, everyone), scaler)


@waiting("building the model")
def restore(resumed: Path | None, s: Settings, world: World) -> tuple[Parts, Progress]:
    """From the run's own checkpoint, else from the weights of init_from, else from the seed."""
    if resumed is None and s.init_from in OWN_INIT:
        return build(s, world), Progress()
    if resumed is None:
        from xsagpt.weights.load import SavedModel  # with the readers of other models' formats

        return build(s, world, SavedModel(s.init_from).fill), Progress()
    parts = build(s, world, resumed=resumed)
    progress = checkpoint.load(resumed, parts.model, None if s.eval_only else parts.optimizer)
    if progress.scaler:
        parts.scaler.load_state_dict(progress.scaler)
    return parts, progress


def check_first(s: Settings, world: World) -> str:
    """Refuses bad settings and unsound ideas, before anything else runs their code.
    Returns why the network could not be judged, or nothing."""
    s.accumulation(world.size)  # which refuses an uneven split
    if s.wandb_log and not find_spec("wandb"):
        raise UserError("wandb_log=True needs the wandb package: pip install wandb")
    doubt = world.on_first(lambda: check_before_training(s))
    world.on_first(lambda: check_optimizer(s))
    return doubt


@contextmanager
def open_run(s: Settings, world: World, doubt: str) -> Iterator[Run]:
    """The folder, then the data, then the model. It changes nothing in the folder."""
    world.together(lambda: memory.check_fits(s, world))
    with claim(s, world) as record:
        resumed = checkpoint.newest_whole(Path(s.out_dir), world=world)
        if not s.eval_only:
            step = checkpoint.step_of(resumed) if resumed else 0
            world.on_first(lambda: check_steps_left(s, record, step))
        with closing(task_of(s)(open_data(s, record, world), s, world)) as task:
            yield Run(task, *restore(resumed, s, world), record, resumed, doubt)


def introduction(run: Run, record: Record, s: Settings, world: World) -> list[str]:
    model = run.parts.model
    lines = [
        f"{s.label}, {sum(p.numel() for p in model.parameters()):,} parameters "
        f"({sum(p.numel() for p in memory.tables(model)):,} in embeddings and the head), "
        f"on {world.size} x {world.device.type} in {str(world.dtype).removeprefix('torch.')}; "
        f"{s.step_tokens:,} tokens a step in {s.accumulation(world.size)} micro-step(s); "
        f"validating on {run.task.describe_validation()} of {s.dataset}",
        run.task.describe(),
    ]
    if run.resumed:
        lines.append(f"continuing {s.out_dir} from step {run.progress.step}")
    for change in record["changes"]:
        if change["iter"] == run.progress.step and change["setting"] in s.roles():
            lines.append(f"from here {change['setting']} is {change['to']}, not {change['from']}")
    return lines


@contextmanager
def launch(
    run: Run, s: Settings, world: World, stop_requested: Callable[[], bool] | None
) -> Iterator[tuple[Metrics, Saver, Lockstep]]:
    """Record this launch, compile, and catch signals. On leaving, note how the run has ended."""
    folder, (task, parts, progress, _, resumed, doubt) = Path(s.out_dir), run
    with ExitStack() as stack:
        batches = task.batches(progress.step, Position(progress.shard, progress.row))
        stack.callback(batches.close)
        record = begin(s, run.record, task.identity(), progress.step, world)
        world.on_first(lambda: task.keep_in(folder))
        world.on_first(lambda: checkpoint.tidy(folder, resumed))
        metrics = world.together(lambda: Metrics(s, progress.step, record, world.rank))
        stack.callback(metrics.close)
        for line in introduction(run, record, s, world):
            metrics.say(line)
        if progress.step < s.max_iters:
            warm_up(parts.net, s, world)

        def write_checkpoint() -> None:
            metrics.sync()
            progress.scaler = parts.scaler.state_dict()
            checkpoint.save(parts.model, parts.optimizer, progress, s, world)

        saver = Saver(write_checkpoint, progress, resumed is not None, s, world)
        with (
            Stop(folder, world.rank, stop_requested) as stop,
            training_in(folder, world.rank),
            world.waiting(s.collective_timeout),
        ):
            ranks = Lockstep(batches, stop, s, world)
            yield metrics, saver, ranks
            if ranks.signal:
                stop.keep_catching()
        if not ranks.stopped:
            world.on_first(lambda: outcome.note_finished(folder, progress.step))
            if s.model_check and sum(p.numel() for p in parts.model.parameters()) > 1e8:
                metrics.say("saved. Checking the trained weights for leaks, which can take minutes")
            world.on_first(lambda: outcome.check_after_training(s, progress.step, doubt))
            metrics.say(f"{folder} is finished at step {progress.step}")
