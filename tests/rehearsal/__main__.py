"""Take train.py through its CUDA path on a card that computes nothing. See docs/cluster.md.

make rehearse                                                 # the project's own set
make rehearse ARGS="--only=shaw"                              # those with this in their name
make rehearse ARGS="config/xsa_2p7b.py --attn_mode=mine"      # your run: train.py's arguments
make rehearse ARGS="config/sa_124m.py --card=t4 --cards=1"
make rehearse ARGS="--nanogpt=CHECKOUT"                       # a step's counts beside nanoGPT's
"""

import argparse
import json
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests import hub
from tests.rehearsal import card
from tests.rehearsal.cases import Case, beside_nanogpt, cases
from tests.rehearsal.play import Result, play
from xsagpt.configurator import Settings
from xsagpt.corpus.sources import ALIASES, stdlib_files
from xsagpt.settings.arguments import build, read_arguments
from xsagpt.system import cli
from xsagpt.system.console import UserError, table
from xsagpt.tokens.tokenizer import gpt2_vocabulary
from xsagpt.training.memory import WORKSPACES

EXCESS = 0.15  # of the estimate over the peak in our own cases, WORKSPACES aside

# Importing torch and its compiler takes long. One process does it, and is copied for each case.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.rehearsal.preload"])


def parse(argv):
    parser = argparse.ArgumentParser(
        "make rehearse",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--card", type=str.lower, choices=card.CARDS, default="h100", help="for your run (h100)")
    add("--cards", type=int, default=8, help="how many of them (8)")
    add("--only", nargs="+", help="parts of the names of cases")
    add("--jobs", type=int, default=min(8, len(os.sched_getaffinity(0))), help="cases at a time")
    add("--kernels", type=Path, help="a folder that keeps the compiled kernels for the next time")
    add("--nanogpt", type=Path, help="a checkout of nanoGPT, to count its step and ours at 124M")
    options, arguments = parser.parse_known_args(argv)
    if options.nanogpt and not (options.nanogpt.expanduser() / "model.py").is_file():
        parser.error(f"--nanogpt={options.nanogpt} holds no model.py")
    if options.nanogpt and arguments:
        parser.error("--nanogpt has its own runs: leave out train.py's arguments")
    if min(options.cards, options.jobs) < 1:
        parser.error("--cards and --jobs must be at least 1")
    if not arguments and any(word.startswith("--card") for word in argv):
        parser.error("--card and --cards are for a run of your own: name its config file too")
    return options, arguments


def settings_of(case):
    return build(Settings, read_arguments(Settings, case.arguments, None))


def serve_fineweb():
    """FineWeb's layout on a local hub server, with Python's source as its text."""
    texts = [path.read_text(errors="replace")[:8000] for path in stdlib_files()]
    shards = [hub.parquet(texts[i::3]) for i in range(3)]
    files = hub.fineweb(shards) | {"sample/10BT/000_00000.parquet": shards[0]}
    server = hub.Hub()
    server.publish(ALIASES["fineweb100b"].repo, files)
    return server.url


def run(case, folder, scratch, hub_url, users_own):
    folder.mkdir()
    environment = {}
    if settings_of(case).dataset in ALIASES:
        environment = {"HF_ENDPOINT": hub_url, "HF_HOME": str(scratch / "hub")}
        environment |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
    # The made-up FineWeb must never reach the user's own cache of tokens.
    apart = case._replace(arguments=[*case.arguments, f"--cache_dir={scratch / 'cache'}"])
    process = FORKS.Process(target=play, args=(apart, folder, environment))
    process.start()
    process.join()
    log = (folder / "log.txt").read_text(errors="replace")
    if process.exitcode:
        result = Result(faults=[f"{log}\nthe process ended with status {process.exitcode}"])
    else:
        result = Result(**json.loads((folder / "result.json").read_text()))
    if not users_own and result.peak and result.estimate > (1 + EXCESS) * result.peak + WORKSPACES:
        result.faults.append(f"the estimate is more than {EXCESS:.0%} above the peak")
    lines = [f"{case.name}: {outcome(case, result)}"]
    if users_own or outcome(case, result) == "FAILED":
        notices = [line for line in log.splitlines() if line.startswith("notice: ")]
        lines += [f"train.py {shlex.join(case.arguments)}", *notices, *result.faults, ""]
    print("\n".join(dict.fromkeys(lines)), flush=True)
    return result


def outcome(case, result):
    if case.must_fail_with:
        return "caught" if case.must_fail_with in "".join(result.faults) else "FAILED"
    return "FAILED" if result.faults else "passed"


def row(case, result):
    where = [case.name, f"{case.ranks} x {case.card}"]
    end = [round(result.seconds), outcome(case, result)]
    if not result.batch_size:  # it stopped on the way
        return [*where, *[""] * 8, *end]
    *counts, allocated = result.counts
    peak, estimate = (
        f"{size / 1e9:.1f}" if size else "" for size in (result.peak, result.estimate)
    )
    run = [result.batch_size, peak, estimate, result.graph_breaks]
    return [*where, *run, *counts, f"{allocated / 1e9:.1f}", *end]


def main(argv):
    options, arguments = parse(argv)
    known = beside_nanogpt(options.nanogpt) if options.nanogpt else cases()
    if arguments:
        chosen = [Case("your run", options.card, options.cards, arguments)]
    else:
        parts = options.only or [""]
        chosen = list({c.name: c for part in parts for c in known if part in c.name}.values())
    if not chosen:
        raise UserError(f"no case matches. The cases: {'; '.join(case.name for case in known)}")
    settings = list(map(settings_of, chosen))

    kernel_failed = 0
    if not (arguments or options.only or options.nanogpt):
        command = [sys.executable, "-m", "tests.rehearsal.kernel"]
        kernel_failed = subprocess.call(command, env=os.environ | {"TRITON_INTERPRET": "1"})

    with TemporaryDirectory() as name:
        scratch = Path(name)
        kernels = (options.kernels or scratch).absolute()
        if any(s.tokenizer_name.startswith("gpt2") for s in settings):
            shutil.copytree(gpt2_vocabulary(settings[0].cache_dir).parent, scratch / "cache/gpt2")
        os.environ |= card.build(scratch) | {
            # Not torch's usual folders: a real card must not find the mock's timings there.
            "TORCHINDUCTOR_CACHE_DIR": str(kernels / "inductor"),
            "TRITON_CACHE_DIR": str(kernels / "triton"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCHINDUCTOR_UNIQUE_KERNEL_NAMES": "0",  # so that cases share their equal kernels
            "TRITON_DISABLE_LINE_INFO": "1",  # a quarter of the time to compile
            "OMP_NUM_THREADS": "1",
            "PYTHONFAULTHANDLER": "1",
        }
        folders = [scratch / str(i) for i in range(len(chosen))]
        with ThreadPoolExecutor(options.jobs) as pool:
            each = partial(run, scratch=scratch, hub_url=serve_fineweb(), users_own=bool(arguments))
            results = list(pool.map(each, chosen, folders))

    header = ["run", "on", "batch_size", "peak GB", "estimate", "graph breaks"]
    header += ["launches a step", "waits", "collectives", "GB allocated", "CPU s", "result"]
    print("\n" + table(header, map(row, chosen, results)))
    return int(kernel_failed or "FAILED" in map(outcome, chosen, results))


if __name__ == "__main__":
    cli.run(main)
