"""Train a GPT, or continue the run that out_dir holds.

python train.py config/cpu_small.py --attn_mode=xsa --out_dir=out/xsa
torchrun --nproc_per_node=8 train.py config/xsa_1p4b.py
"""

import math
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from xsagpt import cli
from xsagpt.arguments import read_arguments
from xsagpt.checks.check import check_before_training
from xsagpt.configurator import Settings
from xsagpt.console import Diverged, notice
from xsagpt.corpus.loader import Position
from xsagpt.device import send
from xsagpt.model import GPT
from xsagpt.networks import network_for
from xsagpt.resolve import settle
from xsagpt.runs import checkpoint, outcome
from xsagpt.runs.checkpoint import Progress
from xsagpt.runs.folder import begin, claim, training_in
from xsagpt.runs.record import OWN_INIT
from xsagpt.runs.saving import Saver, every
from xsagpt.tasks.held_out import Validation, further_lines
from xsagpt.tasks.text import open_training_data
from xsagpt.tokenizer import vocab_size
from xsagpt.training import costs, memory
from xsagpt.training.compile import accumulating, clear_gradients, evaluating, parallelise, warm_up
from xsagpt.training.lockstep import Lockstep
from xsagpt.training.metrics import Metrics
from xsagpt.training.optim import learning_rate, make_optimizer
from xsagpt.training.stopping import Stop
from xsagpt.training.wandb_log import check_wandb
from xsagpt.weights.load import SavedModel
from xsagpt.world import World, join_world, whole


class Parts(NamedTuple):
    model: GPT
    net: nn.Module  # the model as a step calls it: compiled, and under DDP or FSDP
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler  # does nothing unless dtype is float16


def build(
    s: Settings, world: World, weights: SavedModel | None = None, resumed: Path | None = None
) -> Parts:
    config = s.model_config(vocab_size(s.tokenizer_name))
    with world.device:
        model = network_for(config)(config, s.seed)
    if weights:
        weights.fill(model)
    net = parallelise(model, s, world)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    optimizer = make_optimizer(model, s, checkpoint.optimizers_in(resumed) if resumed else None)
    return Parts(model, net, optimizer, scaler)


def on_device(tokens: np.ndarray, world: World) -> Tensor:
    return send(torch.from_numpy(tokens.astype(np.int64)), world.device)


def train_step(
    parts: Parts,
    tokens: np.ndarray,
    step: int,
    s: Settings,
    world: World,
    ranks: Lockstep | None = None,
) -> dict[str, float] | None:
    """One update from the global batch (sequences, block_size + 1). None if a signal cut it short,
    which leaves the weights as they were."""
    model, net, optimizer, scaler = parts
    shares = tokens.reshape(world.size, s.accumulation(world.size), -1, *tokens.shape[1:])
    micro_batches = on_device(shares[world.rank], world)
    micro_steps = len(micro_batches)

    # Forward and backward, adding up the gradients of the micro-batches.
    loss_sum = torch.zeros((), device=world.device)
    for i, batch in enumerate(micro_batches):
        if i > 0 and ranks and ranks.should_drop_step():
            optimizer.zero_grad()
            return None
        # Dropout depends on the place in the run alone, so there is no random state to save.
        place = f"{s.seed} {step} {world.rank * micro_steps + i}"
        torch.manual_seed(zlib.crc32(place.encode()))
        with accumulating(net, last=i == micro_steps - 1):
            with world.autocast():
                _, micro_loss = net(batch[:, :-1], batch[:, 1:])
            scaler.scale(micro_loss / micro_steps).backward()
        loss_sum += micro_loss.detach()
    scaler.unscale_(optimizer)
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    norm = whole(nn.utils.get_total_norm(gradients))

    # The step's one wait for the device. A row for each rank: its loss, the norm, and its flags.
    reports = world.exchange(torch.stack([loss_sum, norm]), ranks.flags() if ranks else [])
    loss = float(np.float32(reports[:, 0].sum()) / np.float32(micro_steps * world.size))
    grad_norm = float(reports[0, 1])
    if ranks:
        ranks.agree(reports[:, 2:], step)
    # In float16 gradients overflow now and then. The scaler skips that update and scales down.
    gradients_usable = math.isfinite(grad_norm) or scaler.get_scale() > 1
    if not (math.isfinite(loss) and gradients_usable):
        raise Diverged(
            f"training diverged in step {step + 1}: loss {loss}, gradient norm {grad_norm}. "
            "The checkpoints are untouched. Try a lower learning_rate."
        )

    # Clip, and update.
    if 0 < s.grad_clip < grad_norm:
        nn.utils.clip_grads_with_norm_(model.parameters(), s.grad_clip, norm)
    lr = learning_rate(step, s)
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1.0)
    scaler.step(optimizer)
    scaler.update()
    clear_gradients(net)
    return {"loss": loss, "lr": lr, "grad_norm": grad_norm}


def evaluate(
    model: GPT, tokens: np.ndarray, s: Settings, world: World, ranks: Lockstep | None = None
) -> float | None:
    """Mean loss on the held-out sequences, each scored by one rank. None if cut short."""
    total = torch.zeros((), device=world.device)
    with evaluating(model), world.autocast():
        for start in range(0, len(tokens), s.batch_size * world.size):
            if ranks and ranks.overdue():
                return None
            first = start + world.rank * s.batch_size
            rows = tokens[first : first + s.batch_size]
            # Under FSDP a rank with no rows left must still take part in the forward pass.
            batch = on_device(rows if len(rows) else tokens[:1], world)
            _, batch_loss = model(batch[:, :-1], batch[:, 1:])
            total += batch_loss * (len(rows) / len(tokens))
    loss = world.sum(total).item()
    if not math.isfinite(loss):
        raise Diverged(
            f"training diverged: the validation loss is {loss}. The checkpoints are untouched."
        )
    return loss


def loop(
    parts: Parts,
    progress: Progress,
    validation: Validation,
    metrics: Metrics,
    saver: Saver,
    ranks: Lockstep,
    s: Settings,
    world: World,
) -> None:
    """Evaluate and save when due, take a step, log it: until max_iters, or until asked to stop."""
    score = partial(evaluate, parts.model, s=s, world=world, ranks=ranks)
    evaluation = world.gather(metrics.evaluation)[0]  # of this step, if an earlier launch made it
    pass_to_mention = 2

    while True:
        finished = progress.step >= s.max_iters
        evaluation_due = finished or every(s.eval_interval, progress.step)
        if evaluation_due and validation.lacks(evaluation, finished):
            evaluation = validation.evaluate(score, finished, evaluation)
            if evaluation is None:
                break
            metrics.write({"iter": progress.step, **evaluation})
            progress.note_evaluation(evaluation.get("curve_loss") or evaluation["val_loss"])
            ranks.must_meet = True  # a signal may have come meanwhile
        if saver.due(evaluation_due, ranks.clock):
            saver.save()
            ranks.must_meet = True
        if finished:
            break

        began = time.monotonic()
        batch = ranks.next_batch()
        if batch is None:
            break
        data_wait = time.monotonic() - began
        data_pass = batch.epoch + 1
        if data_pass >= pass_to_mention:
            notice(f"the run repeats its data: this is pass {data_pass} over {s.dataset}")
            pass_to_mention = 2 * data_pass

        result = train_step(parts, batch.tokens, progress.step, s, world, ranks)
        if result is None:
            break

        seconds = time.monotonic() - began
        progress.step += 1
        evaluation = None
        progress.seconds += seconds
        progress.shard, progress.row = batch.position
        metrics.write(
            {
                "iter": progress.step,
                "tokens": progress.step * s.step_tokens,
                **result,
                "tokens_per_s": s.step_tokens / seconds,
                "batch_hash": batch.hash,
                "seconds": progress.seconds,
                "data_wait": data_wait,
                "epoch": batch.epoch,
            }
        )
    saver.save()


def restore(resumed: Path | None, s: Settings, world: World) -> tuple[Parts, Progress]:
    """From the run's own checkpoint, else from the weights of init_from, else from the seed."""
    if resumed is None:
        weights = None if s.init_from in OWN_INIT else SavedModel(s.init_from)
        return build(s, world, weights), Progress()
    parts = build(s, world, resumed=resumed)
    progress = checkpoint.load(resumed, parts.model, None if s.eval_only else parts.optimizer)
    if progress.scaler:
        parts.scaler.load_state_dict(progress.scaler)
    return parts, progress


def train(s: Settings, world: World, stop_requested: Callable[[], bool] | None = None) -> int:
    """Cheap checks first, then the data, then the model. Returns the exit status."""
    s, folder = memory.with_largest_batch(s, world), Path(s.out_dir)
    micro_steps = s.accumulation(world.size)
    check_wandb(s)
    world.together(lambda: memory.check_fits(s, world))
    world.on_first(lambda: check_before_training(s))

    with ExitStack() as stack:
        record = stack.enter_context(claim(s, world))
        resumed = checkpoint.newest_whole(folder, world=world)
        data = open_training_data(s, record, world)
        stack.callback(data.close)
        validation = data.validation
        parts, progress = restore(resumed, s, world)
        if s.eval_only:
            row = validation.evaluate(partial(evaluate, parts.model, s=s, world=world), True)
            if row and world.rank == 0:
                print(data.describe(), *further_lines(row, progress.step), sep="\n")
                print(f"step {progress.step}: val_loss {row['val_loss']}")
            return 0

        loader = data.loader(progress.step, Position(progress.shard, progress.row))
        stack.callback(loader.close)
        record = begin(s, record, data.index, progress.step, world)
        world.on_first(lambda: data.keep_in(folder))
        world.on_first(lambda: checkpoint.tidy(folder, resumed))
        metrics = world.together(lambda: Metrics(s, progress.step, record, world.rank))
        stack.callback(metrics.close)
        metrics.say(
            f"{s.attn_mode}, {costs.size_of(parts.model).total:,} parameters "
            f"({sum(p.numel() for p in memory.tables(parts.model)):,} in embeddings and the head), "
            f"on {world.size} x {world.device.type} in {record['settings']['dtype']}; "
            f"{s.step_tokens:,} tokens a step in {micro_steps} micro-step(s); "
            f"validating on {validation.describe()} of {s.dataset}"
        )
        metrics.say(data.describe())
        if resumed:
            metrics.say(f"continuing {folder} from step {progress.step}")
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
            ranks = Lockstep(loader, stop, s, world)
            loop(parts, progress, validation, metrics, saver, ranks, s, world)
            if ranks.signal:
                stop.keep_catching()
        if not ranks.stopped:
            world.on_first(lambda: outcome.note_finished(folder, progress.step))
            metrics.say(f"{folder} is finished at step {progress.step}")
    return ranks.exit_status(progress.step, s.out_dir)


def main(argv: Sequence[str]) -> int:
    s = settle(read_arguments(Settings, argv, __doc__))
    if s.dry_run:
        if os.environ.get("RANK", "0") == "0":
            print(costs.dry_run(s))
        return 0
    with join_world(s) as world:
        return train(s, world)


if __name__ == "__main__":
    cli.run(main)
