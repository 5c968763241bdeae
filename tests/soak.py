"""Kill a two-process streaming run again and again while its server misbehaves, and check that it
ends bit for bit where an undisturbed run does. The server is slow, has a quota, lets its signed
URLs expire and fails now and then. Needs a clone with the `dev` extra.

    python tests/soak.py --kills=50
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from tests import runs
from tests.hub import Hub, fineweb, parquet
from xsagpt.settings.arguments import build, read_arguments
from xsagpt.system import cli
from xsagpt.system.console import UserError

STEPS_A_KILL = 40


@dataclass
class SoakSettings:
    kills: int = 50  # restarts to force
    seed: int = 0  # of the moments, the signals and the server's faults
    parallel: str = "ddp"  # or fsdp
    wandb: bool = True  # log to it too, offline


def steps_done() -> int:
    return len(runs.rows("out")) if Path("out/metrics.jsonl").exists() else 0


def kill_once(arguments: list[str], step: int, rng: random.Random) -> str:
    """Unless it is killed as it starts, the run first passes `step`."""
    moment = rng.choices(["starting", "training", "saving"], [1, 2, 2])[0]
    number = rng.choice([signal.SIGKILL, signal.SIGTERM])
    whom = rng.choice(["everyone", "everyone", "one rank", "torchrun"])
    step, log = max(step, steps_done()), Path("log.txt")
    logged = len(log.read_text()) if log.exists() else 0
    with runs.background(runs.command("train.py", 2) + arguments) as job:
        if moment == "starting":
            time.sleep(rng.uniform(0.5, 6))
        else:
            runs.wait_for(lambda: job.poll() is not None or steps_done() > step, 300)
            time.sleep(rng.uniform(0, 0.1))
        while moment == "saving" and job.poll() is None and not any(Path().glob("out/*/*.partial")):
            time.sleep(0.001)
        if job.poll() is not None:
            raise UserError(f"the run ended by itself:\n{log.read_text()[-3000:]}")
        family = runs.family(job)
        ranks = family[0].children()
        chosen = {"torchrun": family[:1], "one rank": ranks[-1:]}.get(whom)
        runs.signal_all(chosen if chosen and moment != "starting" else family, number)
        runs.wait_for(lambda: runs.gone(family), 60)  # no worker may be left behind
    if (
        number == signal.SIGTERM
        and moment != "starting"
        and "saved and stopped" not in log.read_text()[logged:]
    ):
        raise UserError(f"SIGTERM to {whom} saved nothing:\n{log.read_text()[-3000:]}")
    return f"{number.name} while {moment}"


def soak(s: SoakSettings) -> None:
    hub, rng, chance = Hub(), random.Random(s.seed), random.Random(s.seed)
    texts = [runs.documents(2000, seed) for seed in range(3)]
    hub.publish("HuggingFaceFW/fineweb", fineweb([parquet(part, 50) for part in texts]))
    os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": os.path.abspath("hf")}
    os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    steps = STEPS_A_KILL * (s.kills + 1)
    common = {"dataset": "fineweb100b", "attn_mode": "xsa", "dropout": 0.1, "parallel": s.parallel}
    common |= {"max_iters": steps, "lr_decay_iters": None, "eval_interval": 50}
    runs.execute(runs.command("train.py", 2) + runs.flags(**common, out_dir="calm", cache_dir="a"))

    faults, kills = Counter[object](), Counter[str]()

    def fault(_: str) -> object:
        faults[kind := chance.choices([None, 429, 503, "cut"], [17, 1, 1, 1])[0]] += 1
        return kind

    hub.reset()
    hub.fault, hub.latency, hub.lifetime, hub.quota, hub.window = fault, 0.02, 3, 6, 5
    arguments = runs.flags(**common, cache_dir="b", checkpoint_interval=7, wandb_log=s.wandb)
    killed_at = []
    for i in range(s.kills):  # one in each stretch of the run
        step = i * STEPS_A_KILL + rng.randrange(STEPS_A_KILL)
        kills[what := kill_once(arguments, step, rng)] += 1
        killed_at.append(steps_done())
        print(f"{i + 1}/{s.kills}: {what}; {steps_done()} of {steps} steps", flush=True)
        if rng.random() < 0.5:  # as on a new machine
            shutil.rmtree("b/v1/tokens", ignore_errors=True)
        hub.key += rng.random() < 0.5  # URLs can end before they said they would
    runs.execute(runs.command("train.py", 2) + arguments)
    runs.assert_same_run("out", "calm")
    torn = Path("log.txt").read_text().count("never finished")
    print(f"kills: {dict(sorted(kills.items()))}; saves left unfinished: {torn}")
    quarters = Counter(4 * step // steps for step in killed_at)
    print(f"kills in each quarter of the run: {[quarters[i] for i in range(4)]}")
    print(f"{faults.total()} requests; faults: { {k: n for k, n in faults.items() if k} }")
    print(f"the hub's counts: {dict(+hub.counts)}")
    print(f"launches that wandb logged: {len(list(Path().glob('out/wandb/offline-run-*')))}")
    print(f"after {steps} steps, every loss, weight and moment equals the undisturbed run's")


def main(argv: Sequence[str]) -> None:
    s = build(SoakSettings, read_arguments(SoakSettings, argv, __doc__))
    folder = tempfile.mkdtemp(prefix="xsagpt-soak-")
    print(f"working in {folder}, which is kept if the check fails", flush=True)
    os.chdir(folder)
    soak(s)
    shutil.rmtree(folder)


if __name__ == "__main__":
    cli.run(main)
