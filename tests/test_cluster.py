"""Several processes and nodes, and signals."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import xsagpt
from tests import runs
from tests.hub import fineweb, parquet
from tests.runs import (
    background,
    column,
    command,
    execute,
    flags,
    rows,
    saved_steps,
    train,
    wait_for,
)
from xsagpt.model import ATTENTION

ENDLESS = {"max_iters": 10**6, "checkpoint_minutes": 0}


def assert_close_runs(a, b):
    assert column(a, "batch_hash") == column(b, "batch_hash")
    for key in ("loss", "grad_norm"):
        assert column(a, key) == pytest.approx(column(b, key), abs=1e-4)
    assert column(a, "val_loss")[-1] == pytest.approx(column(b, "val_loss")[-1], abs=1e-4)
    idx = torch.arange(16)[None]
    torch.testing.assert_close(xsagpt.load(a)(idx)[0], xsagpt.load(b)(idx)[0], atol=1e-3, rtol=0)


def test_every_mode_under_ddp_and_fsdp_matches_one_process():
    arms = {mode: {"attn_mode": mode} for mode in ATTENTION}
    arms["recomputed"] = {"attn_mode": "local", "activation_checkpointing": True, "dropout": 0.1}
    arms["muon"] = {"optimizer": "muon"}
    grid = {"arm": arms, "parallel": ["ddp", "fsdp"]}
    execute([*command("sweep.py", 2), *flags(n_sink=1), f"--grid={grid}"])
    for name, settings in arms.items():
        alone = train(name, n_sink=1, **settings | {"activation_checkpointing": False})
        for layout in grid["parallel"]:
            run = f"out/arm={name},parallel={layout},seed=1337"
            if name == "muon":  # it orthogonalises in bfloat16
                assert column(run, "loss") == pytest.approx(column(alone, "loss"), abs=0.01)
            else:
                assert_close_runs(run, alone)


def test_a_run_goes_on_under_any_layout():
    execute([*command("train.py", 2), *flags(attn_mode="diff", max_iters=3, parallel="fsdp")])
    train(attn_mode="diff", max_iters=6, batch_size=8)
    execute(
        [
            *command("train.py", 4),
            *flags(attn_mode="diff", max_iters=9, batch_size=1, parallel="fsdp"),
        ]
    )
    assert_close_runs("out", train("alone", attn_mode="diff", max_iters=9))


def test_saved_compiled_under_ddp_and_loaded_plain():
    execute([*command("train.py", 2), *flags(attn_mode="local", compile=True)])
    assert_close_runs("out", train("alone", attn_mode="local"))


@pytest.mark.parametrize(
    ("number", "processes"), [(signal.SIGTERM, 2), (signal.SIGUSR1, 1), (signal.SIGINT, 1)]
)
def test_a_signal_to_every_process_saves_the_last_step(number, processes):
    settings = flags(**ENDLESS, wandb_log=number == signal.SIGTERM)  # whose process dies first
    with background([*command("train.py", processes), *settings]) as process:
        wait_for(lambda: len(rows("out")) > 3)
        everyone = runs.family(process)
        runs.signal_all(everyone, number)
        assert process.wait(60) != 0
    wait_for(lambda: runs.gone(everyone), 10)
    assert saved_steps("out") == [len(rows("out"))]
    assert (
        f"{number.name}: saved and stopped at step {len(rows('out'))}"
        in Path("log.txt").read_text()
    )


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


def test_the_slurm_script_stops_early_and_requeues(tmp_path):
    """With stand-ins for Slurm's own commands."""
    Path("bin").mkdir()
    stand_ins = {
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "scontrol": 'if [ $1 = show ]; then echo 127.0.0.1; else echo "$@" > requeued; fi',
    }
    for name, body in stand_ins.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NODEID": "0"}
    env |= {"SLURM_JOB_NODELIST": "here", "SLURM_GPUS_ON_NODE": "1", "PORT": str(runs.free_port())}
    env["PATH"] = f"{tmp_path}/bin:{Path(sys.executable).parent}:{env['PATH']}"
    script = ["bash", runs.ROOT / "scripts/train.slurm", "out", *flags(**ENDLESS)]
    with background(script, env=env) as job:
        wait_for(lambda: len(rows("out")) > 3)
        job.send_signal(signal.SIGUSR1)
        job.wait(60)
    assert saved_steps("out") == [len(rows("out"))]
    assert Path("requeued").read_text() == "requeue 7\n"
