"""Several processes and nodes, and signals."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import xsagpt
from tests import runs
from tests.hub import fineweb, parquet
from tests.models import BACKBONE
from tests.runs import (
    background,
    column,
    command,
    execute,
    flags,
    rows,
    run_forked,
    saved_steps,
    train,
    train_command,
    wait_for,
)
from xsagpt import sweep
from xsagpt import train as trainer
from xsagpt.configurator import Settings
from xsagpt.corpus.loader import Loader
from xsagpt.model import ATTENTION, GPT
from xsagpt.optim import Schedule
from xsagpt.parallel import loopback
from xsagpt.parallel.shards import own, whole
from xsagpt.parallel.world import World, join_world
from xsagpt.runs import checkpoint, folder
from xsagpt.system import cli
from xsagpt.system.console import UserError
from xsagpt.training import run as launching
from xsagpt.training.compile import warm_up
from xsagpt.training.groups import Combined
from xsagpt.training.run import build

ENDLESS = {"max_iters": 10**6, "checkpoint_minutes": 0}


def assert_close_runs(a, b):
    assert column(a, "batch_hash") == column(b, "batch_hash")
    for key in ("loss", "grad_norm"):
        assert column(a, key) == pytest.approx(column(b, key), abs=1e-4)
    assert column(a, "val_loss")[-1] == pytest.approx(column(b, "val_loss")[-1], abs=1e-4)
    idx = torch.arange(16)[None]
    torch.testing.assert_close(xsagpt.load(a)(idx)[0], xsagpt.load(b)(idx)[0], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_every_mode_under_ddp_and_fsdp_matches_one_process():
    arms = {mode: {"attn_mode": mode} for mode in ATTENTION}
    arms["recomputed"] = {"attn_mode": "local", "activation_checkpointing": True, "dropout": 0.1}
    arms["muon"] = {"optimizer": "muon"}
    arms["modern"] = BACKBONE | {"attn_mode": "xsa+forget", "logit_cap": 15.0}
    grid = {"arm": arms, "parallel": ["ddp", "fsdp"]}
    run_forked(partial(cli.run, sweep.main, [*flags(n_sink=1), f"--grid={grid}"]), 2)
    for name, settings in arms.items():
        alone = train(name, n_sink=1, **settings | {"activation_checkpointing": False})
        for layout in grid["parallel"]:
            run = f"out/arm={name},parallel={layout},seed=1337"
            if name == "muon":  # it orthogonalises in bfloat16
                assert column(run, "loss") == pytest.approx(column(alone, "loss"), abs=0.01)
            else:
                assert_close_runs(run, alone)


@pytest.mark.slow
def test_a_run_goes_on_under_any_layout():
    sharded = partial(train_command, attn_mode="diff", parallel="fsdp")
    run_forked(partial(sharded, max_iters=3), 2)
    train(attn_mode="diff", max_iters=6, batch_size=8)
    run_forked(partial(sharded, max_iters=9, batch_size=1), 4)
    assert_close_runs("out", train("alone", attn_mode="diff", max_iters=9))


class ManySlots(torch.optim.Optimizer):
    """Keeps state in each way that an optimiser can under FSDP, and each slot moves the update."""

    @torch.no_grad()
    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.dim() == 2):
            state, grad = self.state[p], p.grad
            news = {
                "sharded_rows": grad.abs().sum(1, keepdim=True),
                "own_rows": own(grad).abs().sum(1),
                "columns": whole(grad).abs().sum(0),  # as long as a square matrix's rows
                "whole": whole(grad).abs(),
                "count": 1,
            }
            state |= {name: state.get(name, 0) + new for name, new in news.items()}
            scale = own(state["sharded_rows"]) + state["own_rows"][:, None] + state["columns"]
            own(p).sub_(own(grad) / (scale + state["whole"].mean() + 0.01 * state["count"]))


def train_with_many_slots(**settings):
    def make_optimizer(model, s, kinds, process_group):
        return Combined([ManySlots(model.parameters(), {})], Schedule(s), kinds)

    launching.make_optimizer = make_optimizer
    train(parallel="fsdp", batch_size=1, tokens_per_step=96, model_check=False, **settings)


@pytest.mark.slow
def test_an_optimisers_own_state_goes_on_under_any_layout():
    for steps, processes in ((2, 2), (3, 1), (5, 3), (6, 2)):
        run_forked(partial(train_with_many_slots, max_iters=steps), processes)
    run_forked(partial(train_with_many_slots, out_dir="alone"))
    assert_close_runs("out", "alone")


@pytest.mark.slow
def test_saved_compiled_under_ddp_and_loaded_plain():
    execute([*command("train.py", 2), *flags(attn_mode="local", compile=True)])
    assert_close_runs("out", train("alone", attn_mode="local"))


def assert_saved_on(number):
    steps = len(rows("out"))
    assert saved_steps("out") == [steps]
    assert f"{number.name}: saved and stopped at step {steps}" in Path("log.txt").read_text()


@pytest.mark.slow
def test_sigterm_to_torchrun_and_wandb_and_every_rank_saves_the_last_step():
    with background([*command("train.py", 2), *flags(**ENDLESS, wandb_log=True)]) as process:
        wait_for(lambda: len(rows("out")) > 3)
        everyone = runs.family(process)
        runs.signal_all(everyone, signal.SIGTERM)
        assert process.wait(60) != 0
    wait_for(lambda: runs.gone(everyone), 10)
    assert_saved_on(signal.SIGTERM)


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGUSR1, 2), (signal.SIGINT, 1)])
def test_a_signal_to_one_rank_and_its_workers_stops_all(number, processes, own_cache):
    with runs.forked(partial(train_command, **ENDLESS), processes) as ranks:
        wait_for(lambda: len(rows("out")) > 3)
        everyone = runs.family(ranks[-1])
        runs.signal_all(everyone, number)
        wait_for(lambda: [rank.exitcode for rank in ranks] == [128 + number] * processes, 60)
    wait_for(lambda: runs.gone(everyone), 10)
    assert_saved_on(number)


def count_in_the_loop(steps):
    """Prints the collectives and the waits for a tensor's value that train.py makes in its loop.
    DDP's own reduction of the gradients is in C++, and is not counted."""
    counts, loop = {"collectives": 0, "waits": 0}, trainer.loop

    def count(owner, name, kind):
        original = getattr(owner, name)

        def counted(*args, **options):
            counts[kind] += 1
            return original(*args, **options)

        setattr(owner, name, counted)

    def counted_loop(*args):
        for name in ("allreduce", "allgather", "broadcast", "barrier"):
            count(torch.distributed.ProcessGroup, name, "collectives")
        for name in ("item", "tolist", "__bool__", "__float__"):
            count(torch.Tensor, name, "waits")
        count(xsagpt.system.device, "synchronize", "waits")
        loop(*args)

    ready = Loader.ready
    Loader.ready = lambda self, timeout=None: ready(self)  # as if the data were always ahead
    trainer.loop = counted_loop
    train(f"out{steps}", max_iters=steps, stop_grace=1000)
    if os.environ["RANK"] == "0":
        print(counts["collectives"], counts["waits"])


def test_a_step_has_one_collective_and_one_wait():
    short, long = (run_forked(partial(count_in_the_loop, n), 2).split()[-2:] for n in (2, 12))
    assert [int(b) - int(a) for a, b in zip(short, long, strict=True)] == [10, 10]


def watch_gradients():
    s = Settings(**runs.TINY).resolved()
    with join_world(s) as world:
        parts, places = build(s, world), set()
        warm_up(parts.net, s, world)
        for p in parts.model.parameters():
            p.register_post_accumulate_grad_hook(
                lambda p: places.add(p.grad.untyped_storage().data_ptr())
            )
        for step, batch in enumerate(runs.stream(2)):
            trainer.train_step(parts, batch.tokens, step, s, world)
    assert len(places) == 1  # so small a model has one bucket


def test_ddp_accumulates_in_its_bucket():
    run_forked(watch_gradients, 2)


def fall_behind(where):
    """Rank 1 has another batch, or is late: for good in a step, or for a while in a save."""
    step, save, take = trainer.train_step, checkpoint.save, Loader.__next__
    if os.environ["RANK"] == "1" and where == "batch":
        Loader.__next__ = lambda self: take(self)._replace(hash="0" * 16)
    if os.environ["RANK"] == "1" and where == "step":
        trainer.train_step = lambda *args: time.sleep(1000) if args[2] == 3 else step(*args)
    if os.environ["RANK"] == "1" and where == "save":
        checkpoint.save = lambda *args: time.sleep(3) or save(*args)
    train_command(collective_timeout=2)


def test_ranks_with_other_batches_stop():
    said = run_forked(partial(fall_behind, "batch"), 2, status=1)
    assert said.count("disagree about the batch of step 1") == 2


@pytest.mark.slow
def test_a_silent_rank_is_given_up_but_a_slow_save_is_not():
    with runs.forked(partial(fall_behind, "step"), 2) as (first, _):
        wait_for(lambda: first.exitcode == 1)
    assert "error: another process has died" in Path("log.txt").read_text()
    assert Path("out/.training").exists()
    run_forked(partial(fall_behind, "save"), 2)
    assert saved_steps("out") == [6]


def train_untied(**settings):
    init = GPT.__init__

    def untied(self, *args):
        init(self, *args)
        self.lm_head.weight = torch.nn.Parameter(self.lm_head.weight.detach().clone())

    GPT.__init__ = untied
    train(parallel="fsdp", **settings)


@pytest.mark.slow
def test_an_untied_head_is_saved_under_fsdp():
    for settings in ({"max_iters": 3}, {}, {"out_dir": "whole"}):
        run_forked(partial(train_untied, **settings), 2)
    runs.assert_same_run("out", "whole")
    manifest = checkpoint.read_manifest(Path("out/checkpoints/step-00000006"))
    assert len(manifest["tensors"]["model/lm_head.weight"]["chunks"]) == 2


@pytest.mark.parametrize(
    ("address", "route", "chosen", "message"),
    [
        ("127.0.1.1", "eno1\t00000000\t0100000A", "eno1", "gloo uses eno1"),
        ("127.0.1.1", "eno1\t0000000A\t00000000", None, "set GLOO_SOCKET_IFNAME"),
        ("10.0.0.2", "eno1\t00000000\t0100000A", None, None),
    ],
)
def test_a_host_name_on_the_loopback(address, route, chosen, message, monkeypatch, capsys):
    env = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "node0"}
    resolver = SimpleNamespace(gethostname=lambda: "node1", gethostbyname=lambda name: address)
    Path("route").write_text(f"Iface\tDestination\tGateway\n{route}\n")
    monkeypatch.setattr(loopback, "os", SimpleNamespace(environ=env))
    monkeypatch.setattr(loopback, "socket", resolver)
    monkeypatch.setattr(loopback, "ROUTES", Path("route"))
    loopback.avoid_loopback()
    assert env.get("GLOO_SOCKET_IFNAME") == chosen
    said = capsys.readouterr().err
    assert message in said if message else not said


def test_a_folder_that_nfs_shows_after_a_minute_is_accepted(monkeypatch):
    s, world, waits = Settings(), World(torch.device("cpu"), torch.float32), []

    def sleep(seconds):
        waits.append(seconds)
        if sum(waits) == 61:
            Path("out").mkdir()
            Path("out/config.json").write_text("this launch")

    monkeypatch.setattr(folder, "time", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(folder, "write_record", lambda *args: {"launch_id": "this launch"})
    folder.begin(s, None, None, 0, world)
    Path("out/config.json").write_text("an earlier one")
    with pytest.raises(UserError, match="all nodes share"):
        folder.begin(s, None, None, 0, world)


def test_a_step_longer_than_the_grace_is_dropped(monkeypatch):
    forward, calls = xsagpt.model.GPT.forward, []

    def interrupted(self, *args, **options):
        calls.append(self.training and self.config.vocab_size == 257)  # not a miniature
        if sum(calls) == 2 * 4 + 2:  # in the third step's second micro-step
            os.kill(os.getpid(), signal.SIGTERM)
        return forward(self, *args, **options)

    handlers = {number: signal.getsignal(number) for number in xsagpt.training.stopping.SIGNALS}
    with monkeypatch.context() as patch:
        patch.setattr(xsagpt.model.GPT, "forward", interrupted)
        assert xsagpt.train.main(flags(stop_grace=0)) == 128 + signal.SIGTERM
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert (saved_steps("out"), sum(calls)) == ([2], 10)
    runs.assert_same_run(train(), train("whole"))


@pytest.mark.slow
def test_two_nodes_with_their_own_caches_and_one_killed(hub):
    hub.publish("HuggingFaceFW/fineweb", fineweb([parquet(runs.documents(300))]))
    settings = {"dataset": "fineweb100b", "checkpoint_interval": 5}

    def nodes(**more):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += ["--master_addr=127.0.0.1", f"--master_port={runs.free_port()}"]
        script = [str(runs.ROOT / "train.py"), *flags(**settings | more)]
        return [
            background([*torchrun, f"--node_rank={i}", *script, f"--cache_dir=node{i}"])
            for i in (0, 1)
        ]

    first, second = nodes(**ENDLESS)
    with first as survivor, second as victim:
        wait_for(lambda: len(rows("out")) > 7)
        runs.signal_all(runs.family(victim), signal.SIGKILL)
        assert survivor.wait(60) != 0
    steps = len(rows("out")) + 5
    first, second = nodes(max_iters=steps)
    with first as a, second as b:
        assert (a.wait(120), b.wait(120)) == (0, 0)
    assert all(list(Path(f"node{i}").glob("v1/tokens/*.tokens")) for i in (0, 1))
    assert_close_runs("out", train("alone", **settings, max_iters=steps))


@pytest.mark.slow
def test_the_readmes_command_trains_and_resumes_at_a_small_size(hub, vocabulary):
    hub.publish("HuggingFaceFW/fineweb", fineweb([parquet(runs.documents(300))]))
    small = """--n_layer=2 --n_embd=16 --n_head=2 --head_dim=8 --block_size=16 --tokens_per_step=128
        --eval_tokens=128 --warmup_iters=1 --lr_decay_iters=20 --learning_rate=0.02 --device=cpu
        --compile=False"""
    readme = [*command("train.py", 2), runs.ROOT / "config/xsa_1p4b.py", *small.split()]
    execute([*readme, "--max_iters=4"])
    assert "continuing out/xsa_1p4b from step 4" in execute([*readme, "--max_iters=8"])
    losses = column("out/xsa_1p4b", "val_loss")
    assert saved_steps("out/xsa_1p4b") == [4, 8] and losses[-1] < losses[0] - 0.5


def slurm(srun):
    """A job's environment, with stand-ins for Slurm's own commands."""
    Path("bin").mkdir(exist_ok=True)
    scontrol = 'if [ $1 = show ]; then echo 127.0.0.1; else echo "$@" >> requeued; fi'
    for name, body in {"srun": srun, "scontrol": scontrol}.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NODEID": "0"}
    env |= {"SLURM_JOB_NODELIST": "here", "SLURM_GPUS_ON_NODE": "1", "PORT": str(runs.free_port())}
    return env | {"PATH": f"{Path.cwd()}/bin:{Path(sys.executable).parent}:{env['PATH']}"}


def test_the_slurm_script_requeues_a_crash_three_times_for_each_checkpoint():
    def requeues(srun):
        Path("requeued").write_text("")
        for _ in range(5):
            execute(["bash", runs.ROOT / "scripts/train.slurm", "out"], status=1, env=slurm(srun))
        return Path("requeued").read_text().count("requeue 7")

    assert requeues("touch out/.training; exit 1") == 3
    Path("out/checkpoints/step-00000010").mkdir(parents=True)
    assert requeues("exit 1") == 0  # a mistake, a divergence or the user's own STOP
    assert requeues("touch out/.training; exit 1") == 3


@pytest.mark.slow
def test_the_slurm_script_stops_early_and_requeues():
    env = slurm('while [[ $1 == --* ]]; do shift; done; exec "$@"')
    script = ["bash", runs.ROOT / "scripts/train.slurm", "out", *flags(**ENDLESS)]
    with background(script, env=env) as job:
        wait_for(lambda: len(rows("out")) > 3)
        job.send_signal(signal.SIGUSR1)
        job.wait(60)
    assert saved_steps("out") == [len(rows("out"))]
    assert Path("requeued").read_text() == "requeue 7\n"
