"""Train a GPT, or continue the run that out_dir holds.

python train.py config/cpu_small.py --attn_mode=xsa --out_dir=out/xsa
torchrun --nproc_per_node=8 train.py config/xsa_1p4b.py
"""

import math
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from xsagpt import cli
from xsagpt.arguments import read_arguments
from xsagpt.configurator import Settings
from xsagpt.console import Diverged, UserError, notice
from xsagpt.corpus.loader import Loader, Position
from xsagpt.corpus.shards import Corpus
from xsagpt.device import synchronize
from xsagpt.model import GPT
from xsagpt.runs import checkpoint
from xsagpt.runs.folder import begin, claim
from xsagpt.runs.record import OWN_INIT
from xsagpt.runs.resolve import settle
from xsagpt.runs.resume import open_data
from xsagpt.tokenizer import vocab_size
from xsagpt.training import costs
from xsagpt.training.compile import accumulating, evaluating, parallelise, warm_up
from xsagpt.training.metrics import Metrics
from xsagpt.training.optim import learning_rate, make_optimizer
from xsagpt.training.parallel import World, join_world, whole
from xsagpt.training.stopping import Stop
from xsagpt.training.wandb_log import check_wandb
from xsagpt.weights.load import SavedModel


class Parts(NamedTuple):
    model: GPT
    net: nn.Module  # the model as a step calls it: compiled, and under DDP or FSDP
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler  # does nothing unless dtype is float16


def build(s: Settings, world: World, weights: SavedModel | None = None) -> Parts:
    with world.device:
        model = GPT(s.model_config(vocab_size(s.tokenizer_name)), s.seed)
    if weights:
        weights.fill(model)
    net = parallelise(model, s, world)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    return Parts(model, net, make_optimizer(model, s), scaler)


def train_step(
    parts: Parts,
    tokens: np.ndarray,
    step: int,
    s: Settings,
    world: World,
    drop: Callable[[], bool] = bool,
) -> dict[str, float] | None:
    """One update from the global batch (sequences, block_size + 1). None if it was dropped."""
    model, net, optimizer, scaler = parts
    share = tokens.reshape(world.size, -1, s.batch_size, s.block_size + 1)[world.rank]
    micro_batches = torch.from_numpy(share.astype(np.int64)).to(world.device)
    n, total = len(micro_batches), torch.zeros((), device=world.device)
    for i, batch in enumerate(micro_batches):
        if i and drop():
            optimizer.zero_grad()
            return None
        # Dropout depends on the place in the run alone, so there is no random state to save.
        torch.manual_seed(zlib.crc32(f"{s.seed} {step} {world.rank * n + i}".encode()))
        with accumulating(net, last=i == n - 1):
            with world.autocast():
                _, loss = net(batch[:, :-1], batch[:, 1:])
            scaler.scale(loss / n).backward()
        total += loss.detach()

    scaler.unscale_(optimizer)
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    mean = world.sum(total) / (n * world.size)
    loss, grad_norm = torch.stack([mean, whole(norm)]).tolist()  # the step's one wait
    overflow_is_normal = scaler.is_enabled() and scaler.get_scale() > 1  # the scaler skips the step
    if not math.isfinite(loss) or not (math.isfinite(grad_norm) or overflow_is_normal):
        raise Diverged(
            f"training diverged in step {step + 1}: loss {loss}, gradient norm {grad_norm}. "
            "The checkpoints are untouched. Try a lower learning_rate."
        )
    if 0 < s.grad_clip < grad_norm:
        nn.utils.clip_grads_with_norm_(model.parameters(), s.grad_clip, norm)
    lr = learning_rate(step, s)
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return {"loss": loss, "lr": lr, "grad_norm": grad_norm}


def evaluate(
    model: GPT, tokens: np.ndarray, s: Settings, world: World, drop: Callable[[], bool] = bool
) -> float | None:
    """Mean loss on the held-out sequences, each scored by one rank. None if it was dropped."""
    total = torch.zeros((), device=world.device)
    with evaluating(model), world.autocast():
        for start in range(0, len(tokens), s.batch_size * world.size):
            if drop():
                return None
            rows = tokens[start + world.rank * s.batch_size :][: s.batch_size]
            # Under FSDP a rank with no rows left must still take part in the forward pass.
            some = rows if len(rows) else tokens[:1]
            batch = torch.from_numpy(some.astype(np.int64)).to(world.device)
            total += model(batch[:, :-1], batch[:, 1:])[1] * (len(rows) / len(tokens))
    loss = world.sum(total).item()
    if not math.isfinite(loss):
        raise Diverged(
            f"training diverged: the validation loss is {loss}. The checkpoints are untouched."
        )
    return loss


def loop(
    parts: Parts,
    progress: checkpoint.Progress,
    loader: Loader,
    held_out: np.ndarray,
    metrics: Metrics,
    stop: Stop,
    s: Settings,
    world: World,
) -> None:
    saved_step, saved_at, unsaved_seconds = progress.step or None, time.monotonic(), 0.0
    evaluated, epoch = world.gather(metrics.evaluated)[0], 0

    def every(interval: int) -> bool:
        return interval > 0 and progress.step % interval == 0

    def save() -> None:
        nonlocal saved_step, saved_at
        if progress.step != saved_step and (progress.step or not s.max_iters):
            metrics.sync()
            progress.scaler = parts.scaler.state_dict()
            checkpoint.save(parts.model, parts.optimizer, progress, s, world)
            saved_step, saved_at = progress.step, time.monotonic()

    while True:
        finished = progress.step >= s.max_iters
        if (finished or every(s.eval_interval)) and not evaluated:
            val_loss = evaluate(parts.model, held_out, s, world, stop.overdue)
            if val_loss is None:
                break
            metrics.write({"iter": progress.step, "val_loss": val_loss})
            if progress.best_val_loss is None or val_loss < progress.best_val_loss:
                progress.best_val_loss, progress.best_step = val_loss, progress.step
            if s.always_save_checkpoint or progress.best_step == progress.step:
                save()
        if (
            every(s.checkpoint_interval)
            or every(s.milestone_interval)
            or 0 < 60 * s.checkpoint_minutes <= unsaved_seconds
        ):
            save()

        start = time.monotonic()
        if finished or stop.instead_of_batch(loader):
            break
        batch, data_wait = next(loader), time.monotonic() - start
        if (batch.epoch + 1).bit_length() > (epoch + 1).bit_length():  # at passes 2, 4, 8, ...
            notice(f"the run repeats its data: this is pass {batch.epoch + 1} over {s.dataset}")
        result = train_step(parts, batch.tokens, progress.step, s, world, stop.drop_step)
        if result is None:
            break
        synchronize(world.device)

        now = time.monotonic()
        reports = world.gather((batch.hash, now - start, now - saved_at))
        if len({report[0] for report in reports}) > 1:
            raise UserError(f"the processes disagree about the batch of step {progress.step + 1}")
        _, stop.step_seconds, unsaved_seconds = reports[0]  # one clock, so that all ranks act alike
        progress.step, evaluated, epoch = progress.step + 1, False, batch.epoch
        progress.shard, progress.row = batch.position
        progress.seconds += stop.step_seconds
        metrics.write(
            {
                "iter": progress.step,
                "tokens": progress.step * s.step_tokens,
                **result,
                "tokens_per_s": s.step_tokens / stop.step_seconds,
                "batch_hash": batch.hash,
                "seconds": progress.seconds,
                "data_wait": data_wait,
                "epoch": epoch,
            }
        )
    save()


def train(s: Settings, world: World, stop_file: Path | None = None) -> int:
    """Cheap checks first, then the data, then the model. Returns the exit status."""
    accumulation, folder = s.accumulation(world.size), Path(s.out_dir)
    check_wandb(s)
    world.together(lambda: costs.check_fits(s, world))
    with ExitStack() as stack:
        record = stack.enter_context(claim(s, world))
        resumed = checkpoint.newest_whole(folder, world=world)
        index = open_data(s, record, world)
        corpus = stack.enter_context(closing(world.together(lambda: Corpus(index, s))))
        held_out = world.together(lambda: corpus.validation(s.eval_tokens or 0))

        parts = build(
            s, world, None if resumed or s.init_from in OWN_INIT else SavedModel(s.init_from)
        )
        progress = (
            checkpoint.load(resumed, parts.model, None if s.eval_only else parts.optimizer)
            if resumed
            else checkpoint.Progress()
        )
        if progress.scaler:
            parts.scaler.load_state_dict(progress.scaler)
        if s.eval_only:
            val_loss = evaluate(parts.model, held_out, s, world)
            world.on_first(lambda: print(f"step {progress.step}: val_loss {val_loss}"))
            return 0

        loader = stack.enter_context(
            closing(Loader(corpus, Position(progress.shard, progress.row)))
        )
        record = begin(s, record, index, progress.step, world)
        world.on_first(lambda: checkpoint.tidy(folder, resumed))
        metrics = stack.enter_context(
            closing(world.together(lambda: Metrics(s, progress.step, record, world.rank)))
        )
        metrics.say(
            f"{s.attn_mode}, {costs.size_of(parts.model).total:,} parameters, "
            f"on {world.size} x {world.device.type} in {record['settings']['dtype']}; "
            f"{s.step_tokens:,} tokens a step in {accumulation} micro-step(s); "
            f"validating on {held_out[:, 1:].size:,} tokens of {s.dataset}"
        )
        if resumed:
            metrics.say(f"continuing {folder} from step {progress.step}")
        if progress.step < s.max_iters:
            warm_up(parts.net, s, world)
        with Stop(s, world, stop_file) as stop:
            loop(parts, progress, loader, held_out, metrics, stop, s, world)
        if not (stop.signal or stop.failure):
            metrics.say(f"{folder} is finished at step {progress.step}")
    return stop.exit_status(progress.step, s.out_dir)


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
