"""Measure speed and memory. Contenders run in separate processes and take turns.

    python bench.py                                  # every mode, at a small shape
    python bench.py config/sa_1p4b.py --suite=all --json=bench.json

Suites: modes (train.py's step), peers (the same step against other GPTs), block (one block over
length and width: the XSA paper's Figure 2), loader, sampler. `all` means these five. Two more
train: loss (how soon other recipes reach the loss that the given settings end at, on your data)
and sweep (six runs of the verdict's size by the clock, against --checkout if given).
"""

import importlib.util
import os
import platform
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_type_hints

import torch

from xsagpt.benchmark import learning, nanochat, peers, subjects, sweeping
from xsagpt.benchmark.race import Result, Setup, race, spread
from xsagpt.configurator import Settings
from xsagpt.model import ATTENTION
from xsagpt.settings.arguments import (
    build,
    declared_options,
    find_config,
    merge,
    read_arguments,
    read_config,
    split_arguments,
)
from xsagpt.study import plots
from xsagpt.system import cli
from xsagpt.system import device as devices
from xsagpt.system.console import UserError, table
from xsagpt.system.files import check_writable, save_json
from xsagpt.system.overwriting import check_outputs
from xsagpt.training import costs, memory

Suite = Literal["modes", "peers", "block", "loader", "sampler", "loss", "sweep", "all"]
AS_GIVEN = "as given"


@dataclass(kw_only=True)
class BenchSettings(Settings):
    suite: tuple[Suite, ...] = ("modes",)  # modes, peers, block, loader, sampler, all, loss, sweep
    modes: tuple[str, ...] = tuple(ATTENTION)  # ideas of any part; the first is the baseline
    rounds: int = 7  # turns that each contender gets
    resident: bool | None = None  # keep all contenders in memory; None: if they fit
    nanogpt: str | None = None  # a checkout of nanoGPT, to time among the peers
    lengths: tuple[int, ...] = (1024, 2048, 4096, 8192, 16384)  # block: at width n_embd
    widths: tuple[int, ...] = (256, 512, 1024, 2048)  # block: at the first length
    plot: str = "out/bench/block.png"  # block: where the plot goes
    recipes: tuple[str, ...] = ("base/modern.py",)  # loss: each is laid over the settings
    nanochat: str | None = None  # loss: a checkout of nanochat, to race too
    nanochat_rates: dict[str, float] = field(default_factory=dict)  # loss: in place of its own
    target: str = AS_GIVEN  # loss: whose run of max_iters sets the loss; a recipe, or nanochat
    seeds: tuple[int, ...] = ()  # loss: race once on each; none: on `seed`
    first_steps: int | None = None  # loss: the first length to try; None: max_iters / 4
    loss_plot: str = "out/bench/loss.png"  # loss: where the plot goes
    checkout: str | None = None  # sweep: another checkout of xsagpt, to time too
    sweep_steps: int | None = None  # sweep: of each run; None: the verdict's
    json: str | None = None  # write every measurement to this file

    def check(self) -> None:
        self.as_settings().check()
        if min(self.rounds, len(self.modes), len(self.lengths), *self.lengths, *self.widths) < 1:
            raise ValueError("rounds, modes, lengths and widths must be positive and not empty")
        uses_modes = {"modes", "block", "sampler", "all"} & set(self.suite)
        for mode in self.modes if uses_modes else ():
            self.as_settings(mode).check()
        if self.nanogpt and not (Path(self.nanogpt).expanduser() / "model.py").is_file():
            raise ValueError(f"nanogpt={self.nanogpt} holds no model.py")
        if self.checkout and not (Path(self.checkout).expanduser() / "sweep.py").is_file():
            raise ValueError(f"checkout={self.checkout} holds no sweep.py")
        if self.nanochat and not (Path(self.nanochat).expanduser() / "nanochat/gpt.py").is_file():
            raise ValueError(f"nanochat={self.nanochat} holds no nanochat/gpt.py")
        if self.nanochat and self.n_head * self.head_size != self.n_embd:
            raise ValueError("nanochat needs n_head x head_dim = n_embd")
        if unknown := self.nanochat_rates.keys() - nanochat.RATES.keys():
            raise ValueError(f"nanochat_rates: {min(unknown)} is not in {list(nanochat.RATES)}")
        entrants = [AS_GIVEN, *self.recipes, *(["nanochat"] if self.nanochat else [])]
        if self.target not in entrants:
            raise ValueError(f"target={self.target} is not in the race: {', '.join(entrants)}")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"seeds={self.seeds} has one twice")
        if "loss" in self.suite and self.lr_decay_iters is not None:
            raise ValueError("the loss suite varies the runs' length: leave lr_decay_iters unset")
        if "loss" in self.suite and not 0 < self.first_length <= self.max_iters:
            raise ValueError(f"first_steps={self.first_length} must lie in 1..max_iters")

    @property
    def first_length(self) -> int:
        return self.max_iters // 4 if self.first_steps is None else self.first_steps

    def as_settings(self, mode: str | None = None, **changes: Any) -> Settings:
        """With one of `modes` in place of attn_mode. Each option goes to the ideas that have it."""
        own = {name: getattr(self, name) for name in asdict(Settings())}
        if mode is not None:
            names = ATTENTION.split(mode, "modes")
            others = [name for name in names if not ATTENTION.is_attention(name)]
            own["attn_mode"] = "+".join(name for name in names if name not in others) or "sa"
            own["idea"] = "+".join(filter(None, [self.idea, *others])) or None
        declared = declared_options(own["attn_mode"], own["idea"])
        own["options"] = {name: value for name, value in self.options.items() if name in declared}
        return Settings(**own | changes)

    def training(self, mode: str | None = None, **changes: Any) -> Settings:
        return self.as_settings(mode, **changes).resolved()


def run(setups: dict[str, Setup], s: BenchSettings, bytes_each: float = 0) -> dict[str, Result]:
    fits = bytes_each * len(setups) < 0.9 * devices.capacity(devices.choose_device(s.device))
    return race(setups, s.rounds, s.device, fits if s.resident is None else s.resident)


def compare_steps(setups: dict[str, Setup], s: BenchSettings, weight: float) -> dict[str, Any]:
    """`weight`: a contender's memory over that of our own step."""
    own, world = s.training(), subjects.alone(s)
    own.accumulation(1)
    memory.check_fits(own, world)
    needed = sum(memory.estimate(own, world.device.type, world.dtype, 1).values())
    share = len(setups) / (len(setups) + 1)  # the matmul needs next to nothing
    results = run(setups | {"matmul": partial(subjects.matmul, own)}, s, weight * needed * share)
    rate = 2 * subjects.matmul_size(own) ** 3 / results.pop("matmul").median
    (first, baseline), rows, out = next(iter(results.items())), [], {}
    for name, r in results.items():
        size = costs.size_of(costs.skeleton(s.training(name if name in s.modes else "sa")))
        speed, ratio = s.step_tokens / r.median, r.over(baseline)
        flops = size.flops_per_token and size.flops_per_token * speed
        state = size.decoding_state_bytes
        out[name] = asdict(r) | {"tokens_per_s": speed, "flops_per_s": flops, "time_ratio": ratio}
        out[name]["decoding_state_bytes"] = state
        work = [f"{flops / 1e9:,.0f}", f"{flops / rate:.0%}"] if flops else ["not known", ""]
        sizes = [f"{r.peak_bytes / 1e9:.2f}", "not known" if state is None else f"{state:,}"]
        rows.append([name, f"{speed:,.0f}", spread(ratio), *work, *sizes, r.kernel])
    header = ["", "tokens/s", f"time / {first}", "GFLOP/s", "of matmul", "peak GB"]
    header += ["decoding state, bytes", "attention"]
    print(table(header, rows), f"matmul: {rate / 1e9:,.0f} GFLOP/s", sep="\n")
    return {"contenders": out, "matmul_flops_per_s": rate}


def modes_suite(s: BenchSettings) -> dict[str, Any]:
    setups = {mode: partial(subjects.step, s.training(mode)) for mode in s.modes}
    return compare_steps(dict(setups), s, 1)


def has_their_shape(s: BenchSettings) -> bool:
    if s.n_head * s.head_size != s.n_embd:
        print("GPT-NeoX and nanoGPT are left out: they need n_head x head_dim = n_embd")
    return s.n_head * s.head_size == s.n_embd


def peers_suite(s: BenchSettings) -> dict[str, Any]:
    sa = s.training("sa")
    setups: dict[str, Setup] = {"xsagpt": partial(subjects.step, sa)}
    setups["plain PyTorch"] = partial(peers.plain, sa)
    if has_their_shape(s):
        setups["GPT-NeoX"] = partial(peers.neox, sa)
        if s.nanogpt:
            setups["nanoGPT"] = partial(peers.nanogpt, sa, s.nanogpt)
    return compare_steps(setups, s, 1.15)


def block_suite(s: BenchSettings) -> list[dict[str, Any]]:
    curves = {
        "length": [(length, s.n_embd) for length in s.lengths],
        "width": [(s.lengths[0], width) for width in s.widths],
    }
    points: dict[tuple[int, int], dict[str, Result]] = {}
    for length, width in dict.fromkeys(curves["length"] + curves["width"]):
        heads = s.n_head if width == s.n_embd else max(2, width // s.head_size // 2 * 2)
        shape = {"block_size": length, "n_embd": width, "n_head": heads, "head_dim": s.head_size}
        setups = {m: partial(subjects.block, s.training(m, **shape)) for m in s.modes}
        points[length, width] = run(dict(setups), s)
    rows, base = [], s.modes[0]
    for point, results in points.items():
        cells = [
            (f"{r.median * 1e3:,.0f} ms" if m == base else f"{r.over(results[base])[0]:.2f}x")
            + f", {r.work_bytes / 1e6:,.0f} MB"
            for m, r in results.items()
        ]
        rows.append([*point, *cells])
    print(table(["length", "width", *s.modes], rows))
    with plots.panels(s.plot, 4, columns=2) as axes:
        for i, (name, curve) in enumerate(item for item in curves.items() if item[1]):
            x, held = [point[i] for point in curve], ("width", "length")[i]
            for mode in s.modes:
                line = [points[point][mode] for point in curve]
                axes[i].plot(x, [r.median * 1e3 for r in line], "o-", label=mode)
                axes[i + 2].plot(x, [r.work_bytes / 1e6 for r in line], "o-")
            for ax, label in ((axes[i], "forward and backward, ms"), (axes[i + 2], "peak MB")):
                ax.set(xlabel=f"{name} ({held} {curve[0][1 - i]})", ylabel=label)
                ax.set_yscale("log", base=2)
                ax.yaxis.set_major_formatter("{x:,.0f}")
                plots.doubling_axis(ax, x)
    return [
        {"length": length, "width": width, "mode": mode, **asdict(result)}
        for (length, width), results in points.items()
        for mode, result in results.items()
    ]


def loader_suite(s: BenchSettings) -> dict[str, float]:
    rates = subjects.loader_rates(s.training())
    rows = [[name, f"{rate / 1e6:,.1f}"] for name, rate in rates.items()]
    print(table([f"{s.dataset}, {s.tokenizer_name}", "M tokens/s"], rows))
    return rates


def sampler_suite(s: BenchSettings) -> dict[str, Any]:
    new = max(1, min(96, s.block_size - subjects.PROMPT))
    setups: dict[str, Setup] = {
        mode: partial(subjects.sampler, s.training(mode), new) for mode in s.modes
    }
    if has_their_shape(s):
        setups["transformers"] = partial(subjects.their_sampler, s.training(), new)
    results = run(setups, s, 4 * costs.size_of(costs.skeleton(s)).total + 1e9)
    base = results[s.modes[0]]
    rows = [[name, f"{new / r.median:,.1f}", spread(r.over(base))] for name, r in results.items()]
    print(table(["sampling", "tokens/s", f"time / {s.modes[0]}"], rows))
    return {name: asdict(r) | {"tokens_per_s": new / r.median} for name, r in results.items()}


def loss_suite(s: BenchSettings) -> dict[str, Any]:
    entrants = {AS_GIVEN: learning.Entrant(learning.ours, s.training)}
    for recipe in s.recipes:
        changes = merge(read_config(find_config(recipe)), get_type_hints(Settings))
        entrants[recipe] = learning.Entrant(learning.ours, partial(s.training, **changes))
    if s.nanochat:
        theirs = partial(nanochat.learner, s.nanochat, s.nanochat_rates)
        entrants["nanochat"] = learning.Entrant(theirs, s.training)
    entrants = {s.target: entrants[s.target]} | entrants  # the first sets the loss to reach
    for entrant in entrants.values():  # a wrong path or recipe should not cost the race
        subjects.open_data(entrant.settings()).close()
    results = run({name: entrant.work for name, entrant in entrants.items()}, s)

    print("The steps are timed. What follows trains, and needs no quiet machine.", flush=True)
    devices.tune(subjects.alone(s).device)
    heats = [learning.heat(entrants, n, s.first_length, s.max_iters) for n in s.seeds or [s.seed]]
    print(learning.standings(heats, results))
    learning.plot(s.loss_plot, heats, results)
    step_seconds = {name: r.seconds for name, r in results.items()}
    return {"step_seconds": step_seconds, "seeds": [heat._asdict() for heat in heats]}


def sweep_suite(s: BenchSettings) -> dict[str, Any]:
    flags = [f"--max_iters={s.sweep_steps}"] if s.sweep_steps else []
    print(f"Whatever the settings above: sweep.py {shlex.join([*sweeping.ARGUMENTS, *flags])}")
    results = sweeping.race(s.checkout, s.rounds, flags)
    first, base = next(iter(results.items()))
    rows = [[name, f"{r.median:.1f}", spread(r.over(base))] for name, r in results.items()]
    print(table(["sweep", "seconds", f"time / {first}"], rows))
    return {name: r.seconds for name, r in results.items()}


SUITES = {
    "modes": modes_suite,
    "peers": peers_suite,
    "block": block_suite,
    "loader": loader_suite,
    "sampler": sampler_suite,
    "loss": loss_suite,
    "sweep": sweep_suite,
}
ALL = ("modes", "peers", "block", "loader", "sampler")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].split("\n")[0]
    return f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type


def main(argv: Sequence[str]) -> None:
    kinds = get_type_hints(BenchSettings)
    if not split_arguments(argv, kinds)[0]:
        argv = ["bench_small", *argv]
    s = build(BenchSettings, read_arguments(BenchSettings, argv, __doc__))
    chosen = [name for name in SUITES if name in s.suite or ("all" in s.suite and name in ALL)]
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("bench.py measures one device: run it with python, not torchrun")
    if {"peers", "sampler"} & set(chosen) and not importlib.util.find_spec("transformers"):
        raise UserError("the peers and sampler suites need transformers: pip install 'xsagpt[hf]'")
    if s.dry_run:
        print(costs.dry_run(s.training()))
        return
    check_writable(s.json, s.plot if "block" in chosen else None)
    check_writable(s.loss_plot if "loss" in chosen else None)
    configs = [str(find_config(name)) for name in split_arguments(argv, kinds)[0]]
    check_outputs(configs, s)
    world = subjects.alone(s)
    machine = f"{hardware(world.device)}, torch {torch.__version__}, {str(world.dtype)[6:]}"
    print(
        f"{machine}\n{s.n_layer} layers, width {s.n_embd}, length {s.block_size}, "
        f"{s.step_tokens:,} tokens a step in {s.accumulation(1)} micro-step(s). "
        f"Medians of {s.rounds} rounds; in brackets, the range."
    )
    out: dict[str, Any] = {"machine": machine, "settings": asdict(replace(s, json=None))}
    for name in chosen:
        print(flush=True)
        out[name] = SUITES[name](s)
        save_json(s.json, out)


if __name__ == "__main__":
    cli.run(main)
