"""The way on from a verdict: each arm as a config file for a larger size, and the next command."""

import shlex
import shutil
import sys
from pathlib import Path

import xsagpt
from xsagpt.source import paths
from xsagpt.study.comparison import Comparison
from xsagpt.study.results import ROLES, Run
from xsagpt.system.files import read_json, write_atomic
from xsagpt.translation.settings import TranslationSettings
from xsagpt.verdict import ledger
from xsagpt.verdict.options import read_arm
from xsagpt.verdict.protocol import Plan

# A larger size has its own values of these, and of the settings declared Free or Indirect.
OF_THE_SIZE = {"n_layer", "n_embd", "n_head", "head_dim", "mlp_width", "block_size"}
OF_THE_SIZE |= {"tokens_per_step", "warmup_iters", "lr_decay_iters"}
OF_THE_DATA = {"tokenizer", "val_fraction", "shuffle_mb", "eval_tokens", "final_eval_tokens"}
LEFT_OUT = {*OF_THE_SIZE, *OF_THE_DATA, *TranslationSettings.__annotations__, "seed", "dtype"}


def config_text(run: Run, name: str, own: set[str], needs: str) -> str:
    """Every setting is written out, so that nothing of the size's own recipe is left."""
    stored = read_json(run.folder / "config.json")["settings"]  # those that its code knows
    s = run.settings | paths.with_files(run.settings, run.record["code"]["ideas"])
    names = [n for n in s if n in stored and ROLES.get(n) not in ("free", "indirect")]
    values = {n: s[n] for n in names if n not in LEFT_OUT and (n in ROLES or run.is_edit)}
    options = values.pop("options", {})
    lines = [
        f"# {name!r} as it was judged, without its size or its data. Lay it over a size.{needs}"
    ]
    lines += [f"{setting} = {value!r}" for setting, value in (values | options).items()]
    for setting in sorted(own & OF_THE_SIZE):  # train.py refuses the dots
        lines += [
            f"{setting} = ...  # judged at {s[setting]}: choose its value for the larger size"
        ]
    return "\n".join(lines) + "\n"


def write_arms(plan: Plan, c: Comparison) -> None:
    request, (arm, baseline) = plan.request, c.pairs[0]
    differing = {name for name in OF_THE_SIZE if arm.settings[name] != baseline.settings[name]}
    ours, theirs = set(read_arm(request.mode)), set(read_arm(request.options.against))
    needs = "\n# It needs the code of {}." * bool(request.commit)
    texts = {
        "arm.py": config_text(
            arm, c.arm, differing if request.commit else ours, needs.format(c.arm)
        ),
        "baseline.py": config_text(baseline, c.baseline, theirs, needs.format(c.baseline)),
    }
    for name, text in texts.items():
        write_atomic(plan.report_folder / name, text.encode())


def next_steps(plan: Plan, outcome: str) -> str:
    """What became of a winner, and a command."""
    request, said = plan.request, ""
    if outcome == ledger.KEPT and request.commit:
        said = "The edit is kept. Commit it, and the next --against=HEAD has it as its baseline.\n"
    elif outcome == ledger.KEPT:
        chain = ledger.winners(request)
        is_next = bool(chain) and chain[-1]["arm"] == request.mode
        said = f"{request.mode} is kept{', and is the next baseline' * is_next}.\n"
    elif outcome == ledger.UNCONFIRMED:
        said = "It is not kept until it wins on fresh seeds too: add --confirm to this command.\n"
    elif outcome == ledger.REFUTED:
        said = "The win was not confirmed, so it is not kept.\n"
    python = "python" if shutil.which("python") == sys.executable else shlex.quote(sys.executable)
    xsa = "xsagpt" if xsagpt.TOP == xsagpt.PACKAGE else f"{python} -m xsagpt"
    file = shlex.quote(str(Path(plan.report_folder, "arm.py").resolve()))
    return f"{said}To train it large: {xsa} train base/124m {file} --out_dir=out/arm_124m"
