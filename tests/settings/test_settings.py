"""Flags, config files, presets and the dry run."""

import re
import socket
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.run import get_args_parser

from xsagpt import __main__ as commands
from xsagpt import configurator, train
from xsagpt.configurator import Settings
from xsagpt.optim import Schedule
from xsagpt.settings.arguments import build, describe, read_arguments
from xsagpt.system.console import SettingError, UserError
from xsagpt.training import costs


def parse(*argv):
    return build(Settings, read_arguments(Settings, argv, ""))


@pytest.mark.parametrize(
    ("argv", "name", "value"),
    [
        ("--dropout=0", "dropout", 0.0),
        ("--max_iters=2e5", "max_iters", 200_000),
        ("--compile=false", "compile", False),
        ("--compile false", "compile", False),
        ("--dry_run", "dry_run", True),
        ("--wandb_run_name=123", "wandb_run_name", "123"),
        ("--out_dir=runs/lr=3e-4", "out_dir", "runs/lr=3e-4"),
        ("--max_iters 100", "max_iters", 100),
        ("--max-iters=100", "max_iters", 100),
        ("--min_lr=1e-5", "min_lr", 1e-5),
        ("--head_dim=32", "head_dim", 32),
        ("--attn_layers=0,2", "attn_layers", (0, 2)),
        ("--attn_layers=[3]", "attn_layers", (3,)),
        ("xsa_1p4b --head_dim=None --n_head=16", "head_dim", None),
    ],
)
def test_values_take_their_declared_type(argv, name, value):
    got = getattr(parse(*argv.split()), name)
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--n_layer=2.5", "n_layer=2.5.*2 and 3"),
        ("--attn_mode=xas", "attn_mode=xas.*mean xsa"),
        ("--learning_rte=1", "learning_rte.*mean learning_rate"),
        ("typo.py", "typo.py: learning_rte.*mean learning_rate"),
        ("broken.py", "broken.py: SyntaxError"),
        ("--learning_rate=nan", "learning_rate=nan"),
        ("--batch_size=0", "batch_size=0"),
        ("--seed=-1", "seed=-1"),
        ("--compile=maybe", "compile=maybe"),
        ("--max_iters", "needs a value"),
        ("max_iters=3", "mean --max_iters=3"),
        ("xsa_14b", "mean xsa_1p4b"),
    ],
)
def test_mistakes_are_named(argument, message):
    Path("typo.py").write_text("learning_rte = 1e-3\n")
    Path("broken.py").write_text("n_layer = = 3\n")
    with pytest.raises(SettingError, match=message):
        train.main([argument])
    assert not Path("out").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_config_files_as_people_save_them(encoding, newline):
    text = "import time\nn_layer = 3  # café\nmax_iters = 2 * n_layer\nout_dir = 'é'\n"
    Path("my config.py").write_text(text, encoding, newline=newline)
    assert parse("my config.py") == Settings(n_layer=3, max_iters=6, out_dir="é")


def test_a_config_file_in_utf_16_is_refused_as_python_refuses_it():
    Path("wide.py").write_text("n_layer = 3\n", "utf-16")
    with pytest.raises(SettingError, match="wide.py .*save it as UTF-8"):
        parse("wide.py")


def test_a_new_setting_matters_unless_declared_otherwise():
    @dataclass(kw_only=True)
    class Edited(Settings):
        shift: float = 0.0
        colour: configurator.Free[Literal["red", "none"] | None] = None
        positions: Literal["rope", "none"] = "rope"

    roles = Edited.roles()
    assert [roles[name] for name in ("shift", "colour", "n_sink", "dropout")] == [
        "experiment",
        "free",
        "experiment",
        "recipe",
    ]
    flags = ["--shift", "-2.5", "--colour=none", "--positions=none"]
    s = build(Edited, read_arguments(Edited, flags, ""))
    assert (s.shift, s.colour, s.positions) == (-2.5, "none", "none")


def test_later_sources_win():
    s = parse("--n_layer=2", "config/xsa_1p4b.py", "--gradient_accumulation_steps=3")
    assert (s.n_layer, s.n_embd, s.step_tokens) == (2, 2048, 3 * 4 * 2048)


def test_no_setting_is_a_prefix_of_a_torchrun_flag():
    theirs = [flag for action in get_args_parser()._actions for flag in action.option_strings]
    assert "--master_port" in theirs
    assert not [n for n in asdict(Settings()) if any(flag.startswith(f"--{n}") for flag in theirs)]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 5000), st.integers(1, 8))
def test_an_uneven_batch_is_refused_with_values_that_work(batch, block, tokens, processes):
    given = {"batch_size": batch, "block_size": block, "tokens_per_step": tokens}
    if tokens % (batch * block * processes) == 0:
        assert Settings(**given).accumulation(processes) * batch * block * processes == tokens
        return
    with pytest.raises(SettingError) as refusal:
        Settings(**given).accumulation(processes)
    fixes = re.findall(r"(\w+)=(\d+)", str(refusal.value).split("that work")[1])
    assert fixes
    for name, value in fixes:
        assert Settings(**given | {name: int(value)}).accumulation(processes) >= 1


@pytest.mark.parametrize(
    ("argv", "steps"),
    [
        ("", 2000),
        ("--max_iters=3", 0),
        ("--max_iters=500", 50),
        ("xsa_124m --max_iters=5000", 2000),
    ],
)
def test_the_warm_up(argv, steps):
    assert parse(*argv.split()).resolved().warmup_iters == steps


def test_the_schedule():
    s = Settings(learning_rate=1.0, warmup_iters=9, max_iters=109).resolved()
    rates = [Schedule(s).rate(step) for step in (0, 8, 9, 59, 109, 500)]
    assert rates == pytest.approx([0.1, 0.9, 1.0, 0.55, 0.1, 0.1])


@pytest.mark.parametrize(
    ("size", "count", "rate"),
    [("0p7b", 679_477_248, 5e-4), ("1p4b", 1_409_286_144, 4e-4), ("2p7b", 2_684_354_560, 3e-4)],
)
def test_presets_are_the_papers(size, count, rate):
    for mode in ("sa", "xsa", "diff", "local"):
        s = parse(f"config/{mode}_{size}.py")
        assert (s.attn_mode, s.learning_rate, s.step_tokens) == (mode, rate, 524_288)
        assert (s.max_iters, s.block_size, s.dataset) == (200_000, 2048, "fineweb100b")
    assert costs.size_of(costs.skeleton(parse(f"xsa_{size}"))).non_embedding == count


def test_a_dry_run_touches_nothing(capsys, monkeypatch, own_cache):
    monkeypatch.setattr(socket.socket, "connect", None)
    assert train.main(["local_2p7b", "--dry_run=True", "--device=cpu", "--dry_run_devices=8"]) == 0
    out = capsys.readouterr().out
    assert "16 micro-steps x 2 sequences x 8" in out
    assert "estimated memory per device" in out
    assert [path.name for path in Path().iterdir()] == ["corpus.jsonl"]


@pytest.mark.slow
def test_a_run_that_cannot_fit_is_refused():
    with pytest.raises(UserError, match=r"needs about [\d.]+ GB.*parallel=fsdp"):
        train.main(["xsa_2p7b", "--n_embd=25600", "--device=cpu", "--n_layer=200"])
    assert not Path("out").exists()


def test_a_dry_run_plans_for_the_larger_batch_where_a_run_would_take_it(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    plan = ["xsa_1p4b", "--n_layer=1", "--dry_run", "--device=cuda", "--dry_run_devices=8"]
    said = []
    for more in ([], ["--batch_size=8"], ["--batch_size=4"]):
        assert train.main([*plan, *more]) == 0
        said.append(capsys.readouterr().out.splitlines())
    (*lines, otherwise), larger, smaller = said
    assert lines == larger
    assert otherwise.endswith(
        f"batch_size=4, {smaller[-1].removeprefix('estimated memory per device').strip()}"
    )


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_every_command_has_help(name, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["xsagpt", name, "--help"])
    with pytest.raises(SystemExit) as stop:
        commands.main()
    assert stop.value.code == 0
    said = capsys.readouterr().out
    assert "python " in said or name == "export"
    assert len(said.splitlines()) <= 40 and max(map(len, said.splitlines())) <= 100


@pytest.mark.parametrize("name", ["train", "sweep", "bench", "prepare", "translation"])
def test_one_more_flag_gives_every_setting(name, capsys, monkeypatch):
    said = {}
    for flag in ("--help", "--help=all"):
        monkeypatch.setattr("sys.argv", ["xsagpt", name, flag])
        with pytest.raises(SystemExit):
            commands.main()
        said[flag] = capsys.readouterr().out
    assert "--help=all" in said["--help"] and "--beta2=" not in said["--help"]
    assert all(f"  --{setting}=" in said["--help=all"] for setting in vars(Settings()))
    assert "--farthest=16" in said["--help=all"]  # an idea's


def test_every_setting_has_a_line_of_help():
    assert all(comment for _, _, comment in describe(Settings))
