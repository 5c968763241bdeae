"""Train a GPT, or continue the run that out_dir holds.

python train.py config/cpu_small.py --attn_mode=xsa --out_dir=out/xsa
torchrun --nproc_per_node=8 train.py config/xsa_1p4b.py
"""

# Read `train_step`, and then `loop`. The batch comes from xsagpt/corpus/loader.py, the network and
# its loss are in model.py, and the optimisers and the schedule in optim.py.
#
#   s      the settings, declared in configurator.py
#   world  this process among the others: its rank, their number, its device and dtype
#   ranks  what makes all processes stop at the same step after a signal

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

from xsagpt.configurator import Settings
from xsagpt.parallel.shards import whole
from xsagpt.parallel.unused import drop_unused_gradients
from xsagpt.parallel.world import World, join_world
from xsagpt.runs.saving import Saver
from xsagpt.settings.arguments import read_arguments
from xsagpt.system import cli
from xsagpt.system.console import Diverged
from xsagpt.tasks.choose import task_of
from xsagpt.training import memory
from xsagpt.training.compile import accumulating, clear_gradients
from xsagpt.training.lockstep import Lockstep, Stopped, read_results
from xsagpt.training.metrics import Metrics, evaluation_lines
from xsagpt.training.resolve import settle
from xsagpt.training.run import Parts, Run, check_first, launch, open_run
from xsagpt.training.scoring import evaluate


def micro_batches(
    tokens: np.ndarray, s: Settings, world: World
) -> list[tuple[Tensor, Tensor, float]]:
    """This process's part of the global batch: x (B, T), y (B, T), and the weight of their loss."""
    x, y = task_of(s).inputs_and_targets(tokens)  # for text, tokens[:, :-1] and tokens[:, 1:]
    split = (world.size, s.accumulation(world.size), -1)  # (rank, micro-step, B)
    x, y = x.reshape(*split, *x.shape[1:]), y.reshape(*split, *y.shape[1:])
    # For text each weight is 1 / micro-steps. A negative target is skipped, and does not count.
    counts = (y >= 0).sum(axis=(2, 3))
    weights = counts[world.rank] / counts.sum() * world.size
    own_x, own_y = world.send(x[world.rank]), world.send(y[world.rank])
    return list(zip(own_x, own_y, weights.tolist(), strict=True))


def train_step(
    parts: Parts,
    tokens: np.ndarray,
    step: int,
    s: Settings,
    world: World,
    ranks: Lockstep | None = None,
) -> dict[str, float]:
    """One update from the global batch. `step` updates have come before it."""
    model, net, optimizer, scaler = parts  # `net` is the model, compiled and under DDP or FSDP

    # Forward and backward, adding up the gradients of the micro-batches.
    batches = micro_batches(tokens, s, world)
    own_loss = torch.zeros((), device=world.device)
    for i, (x, y, weight) in enumerate(batches):
        if ranks and i > 0:
            ranks.drop_step_if_overdue()  # after a signal, while the weights are still unchanged
        # Dropout depends on the place in the run alone, so there is no random state to save.
        place = f"{s.seed} {step} {world.rank * len(batches) + i}"
        torch.manual_seed(zlib.crc32(place.encode()))
        with accumulating(net, last=i == len(batches) - 1):  # DDP averages only after the last
            with world.autocast():
                _, micro_loss = net(x, y)
            micro_loss = micro_loss * weight
            scaler.scale(micro_loss).backward()  # the scaler does nothing unless in float16
        own_loss += micro_loss.detach()
    drop_unused_gradients(model, world)  # under FSDP, of experts that got no token
    scaler.unscale_(optimizer)
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    norm = whole(nn.utils.get_total_norm(gradients))  # under FSDP, over all the shards

    # The mean loss of all processes. This is the step's one wait for the GPU.
    loss, grad_norm = read_results(own_loss, norm, step, world, ranks)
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
    lr = optimizer.schedule.rate(step)
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1.0)
        group["momentum"] = optimizer.schedule.momentum(step)  # only Muon reads it
    scaler.step(optimizer)
    scaler.update()
    clear_gradients(net)
    return {"loss": loss, "lr": lr, "grad_norm": grad_norm}


def loop(
    run: Run, metrics: Metrics, saver: Saver, ranks: Lockstep, s: Settings, world: World
) -> None:
    """Evaluate and save when due, take a step, log it. After a signal, `ranks` raises Stopped."""
    progress = run.progress  # the step and the place in the data, which checkpoints keep
    score = partial(evaluate, run.parts.model, s=s, world=world, ranks=ranks)
    scores = world.gather(metrics.evaluation)[0]  # of this step, if an earlier launch made them

    while True:
        finished = progress.step >= s.max_iters
        evaluation_due = finished or progress.step % s.eval_interval == 0
        if evaluation_due and run.task.lacks(scores, finished):
            scores = run.task.evaluate(score, finished, scores)
            metrics.write({"iter": progress.step, **scores})
            progress.note_evaluation(scores)
        if save_due := saver.due(evaluation_due, ranks.clock):
            saver.save()
        if finished:
            return

        began = time.monotonic()
        batch = ranks.next_batch(after_pause=evaluation_due or save_due)
        data_wait = time.monotonic() - began
        result = train_step(run.parts, batch.tokens, progress.step, s, world, ranks)
        seconds = time.monotonic() - began

        progress.note_step(batch.position, seconds)
        scores = None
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


def evaluate_only(run: Run, s: Settings, world: World) -> None:
    score = partial(evaluate, run.parts.model, s=s, world=world)
    scores = run.task.evaluate(score, finished=True)
    if world.rank == 0:
        print(run.task.describe())
        print(f"scored on {scores['val_tokens']:,} held-out tokens of {s.dataset}")
        print(*evaluation_lines(scores, run.progress.step, exact=True), sep="\n")


def train(s: Settings, world: World, stop_requested: Callable[[], bool] | None = None) -> int:
    """Returns the exit status, which is 0 only if the run is finished."""
    doubt = check_first(s, world)  # among other things, that the network cannot see ahead
    s = memory.with_largest_batch(s, world)  # larger_batch_size, on a GPU where it fits
    with open_run(s, world, doubt) as run:  # the data, and the model as the last checkpoint left it
        if s.eval_only:
            evaluate_only(run, s, world)
            return 0
        with launch(run, s, world, stop_requested) as (metrics, saver, ranks):
            with suppress(Stopped):
                loop(run, metrics, saver, ranks, s, world)
            saver.save()  # at the last step, or at the one that a signal stopped
    return ranks.exit_status(run.progress.step, s.out_dir)


def main(argv: Sequence[str]) -> int:
    s = settle(read_arguments(Settings, argv, __doc__))  # from here on, settings are only read
    if s.dry_run:
        from xsagpt.training import costs  # counts FLOPs, which training has no need of

        if os.environ.get("RANK", "0") == "0":
            print(costs.dry_run(s))
        return 0
    with join_world(s) as world:  # under torchrun, this connects the processes
        return train(s, world)


if __name__ == "__main__":
    cli.run(main)
