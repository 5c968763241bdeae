"""Each kind of install trains from inside someone else's project."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import runs
from tests.runs import execute


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git", "editable"])
def test_an_install_trains_outside_the_checkout(kind, tmp_path):
    source, python = tmp_path / "source", tmp_path / "env/bin/python"
    shutil.copytree(
        runs.ROOT, source, ignore=shutil.ignore_patterns(".*", "out", "__pycache__", "*.bin")
    )
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    target = ["--editable", source]
    if kind == "wheel":
        execute([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source)
        target = list(source.glob("dist/*.whl"))
    elif kind == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "-m", "test"]):
            execute(["git", *step], cwd=source)
        target = [f"git+{source.as_uri()}"]
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    execute([python, "-m", "pip", "install", *options, *target], env=env)
    if kind != "editable":
        shutil.rmtree(source)
        assert [path.name for path in site.iterdir() if path.suffix in ("", ".py")] == ["xsagpt"]

    Path("data").mkdir()
    for name in ("model.py", "train.py", "configurator.py", "data/__init__.py"):
        Path(name).write_text("raise SystemExit('not ours')")
    execute(
        [python.with_name("xsagpt"), "train", "xsa_1p4b", *runs.flags(out_dir="out", head_dim=8)],
        env=env,
    )
    code = "import importlib, xsagpt, xsagpt.__main__ as c\n"
    code += (
        "for module, _ in c.COMMANDS.values(): print(importlib.import_module(module).__file__)\n"
    )
    code += "print(xsagpt.load('out').config.attn_mode)"
    *files, mode = execute([python, "-c", code], env=env).split()
    assert mode == "xsa"
    assert all(file.startswith(str(tmp_path)) for file in files)
