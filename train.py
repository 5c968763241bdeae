"""Train a GPT, or continue the run that out_dir holds.

python train.py config/cpu_small.py --attn_mode=xsa --out_dir=out/xsa
torchrun --nproc_per_node=8 train.py config/xsa_1p4b.py
"""

import math
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from xsagpt import cli
from xsagpt.arguments import read_arguments
from xsagpt.configurator import Settings
from xsagpt.console import Diverged
from xsagpt.model import GPT
from xsagpt.resolve import settle
from xsagpt.runs.saving import Saver, every
from xsagpt.task import Measure
from xsagpt.tasks.choose import task_of
from xsagpt.training import costs, memory
from xsagpt.training.compile import accumulating, batch_stance, clear_gradients, evaluating
from xsagpt.training.lockstep import Lockstep, Stopped, read_results
from xsagpt.training.metrics import Metrics, evaluation_lines
from xsagpt.training.optim import learning_rate
from xsagpt.training.run import Parts, Run, build, launch, open_run  # noqa: F401 (build is for others)
from xsagpt.world import World, join_world, whole


def train_step(
    parts: Parts,
    tokens: np.ndarray,
    step: int,
    s: Settings,
    world: World,
    ranks: Lockstep | None = None,
) -> dict[str, float]:
    """One update from the global batch. Each process, or rank, takes its own share of the rows."""
    model, net, optimizer, scaler = parts
    micro_steps = s.accumulation(world.size)
    inputs, targets = (
        array.reshape(world.size, micro_steps, -1, *array.shape[1:])  # (rank, micro-step, B, T)
        for array in task_of(s).inputs_and_targets(tokens)
    )
    counts = (targets >= 0).sum(axis=(2, 3))  # a negative target is skipped
    weights = counts[world.rank] / counts.sum() * world.size  # for text, 1 / micro_steps each
    own_inputs, own_targets = world.send(inputs[world.rank]), world.send(targets[world.rank])

    # Forward and backward, adding up the gradients of the micro-batches.
    own_loss = torch.zeros((), device=world.device)
    for i in range(micro_steps):
        if i > 0 and ranks:
            ranks.drop_step_if_overdue()  # after a signal; the weights are not yet changed
        # Dropout depends on the place in the run alone, so there is no random state to save.
        place = f"{s.seed} {step} {world.rank * micro_steps + i}"
        torch.manual_seed(zlib.crc32(place.encode()))
        with accumulating(net, last=i == micro_steps - 1):
            with world.autocast():
                _, micro_loss = net(own_inputs[i], own_targets[i])
            micro_loss = micro_loss * float(weights[i])
            scaler.scale(micro_loss).backward()
        own_loss += micro_loss.detach()
    scaler.unscale_(optimizer)
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    norm = whole(nn.utils.get_total_norm(gradients))

    loss, grad_norm = read_results(own_loss, norm, step, world, ranks)  # the one wait for the GPU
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


def mean_loss(model: GPT, inputs: Tensor, targets: Tensor) -> Tensor:
    return model(inputs, targets)[1]


def evaluate(
    model: GPT,
    tokens: np.ndarray,
    s: Settings,
    world: World,
    ranks: Lockstep | None = None,
    measure: Measure = mean_loss,
) -> float:
    """The mean over the targets of these held-out examples, each of which one rank scores."""
    inputs, targets = task_of(s).inputs_and_targets(tokens)
    shares = (targets >= 0).sum(axis=1) / (targets >= 0).sum()
    total = torch.zeros((), device=world.device)
    with evaluating(model), world.autocast():
        for start in range(0, len(tokens), s.batch_size * world.size):
            if ranks:
                ranks.stop_if_overdue()
            first = start + world.rank * s.batch_size
            rows = slice(first, first + s.batch_size)
            share = float(shares[rows].sum())
            if first >= len(tokens):  # under FSDP a rank with no rows left must still take part
                rows = slice(1)
            with batch_stance(s, world, len(inputs[rows])):
                total += share * measure(model, world.send(inputs[rows]), world.send(targets[rows]))
    mean = world.sum(total).item()
    if not math.isfinite(mean):
        raise Diverged(
            f"training diverged: the validation loss is {mean}. The checkpoints are untouched."
        )
    return mean


def loop(
    run: Run, metrics: Metrics, saver: Saver, ranks: Lockstep, s: Settings, world: World
) -> None:
    """Evaluate and save when due, take a step, log it. After a signal, `ranks` raises Stopped."""
    progress = run.progress
    score = partial(evaluate, run.parts.model, s=s, world=world, ranks=ranks)
    evaluation = world.gather(metrics.evaluation)[0]  # of this step, if an earlier launch made it

    while True:
        finished = progress.step >= s.max_iters
        evaluation_due = finished or every(s.eval_interval, progress.step)
        if evaluation_due and run.task.lacks(evaluation, finished):
            evaluation = run.task.evaluate(score, finished, evaluation)
            metrics.write({"iter": progress.step, **evaluation})
            progress.note_evaluation(evaluation.get("curve_loss") or evaluation["val_loss"])
            ranks.must_meet = True  # a signal may have come meanwhile
        if saver.due(evaluation_due, ranks.clock):
            saver.save()
            ranks.must_meet = True
        if finished:
            return

        began = time.monotonic()
        batch = ranks.next_batch()
        data_wait = time.monotonic() - began
        result = train_step(run.parts, batch.tokens, progress.step, s, world, ranks)
        seconds = time.monotonic() - began

        progress.step += 1
        progress.seconds += seconds
        progress.shard, progress.row = batch.position
        evaluation = None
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


def train(s: Settings, world: World, stop_requested: Callable[[], bool] | None = None) -> int:
    """Returns the exit status."""
    s = memory.with_largest_batch(s, world)
    with open_run(s, world) as run:  # the data, and the model as the last checkpoint left it
        if s.eval_only:
            row = run.task.evaluate(partial(evaluate, run.parts.model, s=s, world=world), True)
            if world.rank == 0:
                lines = evaluation_lines(row, run.progress.step, exact=True)
                print(run.task.describe(), *lines, sep="\n")
            return 0
        with launch(run, s, world, stop_requested) as (metrics, saver, ranks):
            with suppress(Stopped):
                loop(run, metrics, saver, ranks, s, world)
            saver.save()
    return ranks.exit_status(run.progress.step, s.out_dir)


def main(argv: Sequence[str]) -> int:
    s = settle(read_arguments(Settings, argv, __doc__))  # from here on, settings are only read
    if s.dry_run:
        if os.environ.get("RANK", "0") == "0":
            print(costs.dry_run(s))
        return 0
    with join_world(s) as world:
        return train(s, world)


if __name__ == "__main__":
    cli.run(main)
