"""Packages import only downwards. import-linter cannot see the files at the top of a clone."""

import ast
import tomllib
from pathlib import Path

from xsagpt.source.syntax import imports_in

ROOT = Path(__file__).parent.parent
# From the top down. A name may import those in later lines, and no other in its own line.
LAYERS = """
    __main__ sweep bench sample eval data ideas
    verdict
    benchmark
    measure
    study
    translation
    train
    training
    tasks
    weights
    runs
    corpus source kernels checks
    settings optim
    parallel
    configurator
    model tokens
    net system
"""
LEVEL = {name: n for n, line in enumerate(LAYERS.splitlines()) for name in line.split()}
FOLDERS = ("xsagpt", "data", "eval", "ideas", "translation")


def layer_of(module):
    name = module.split(".")[1]
    return name if name in LEVEL else None


def upward_imports(module, source):
    tree = ast.parse(source)
    own = layer_of(module)
    assert own, f"{module} is in no layer"
    names = [name for name in imports_in(tree, module.rpartition(".")[0]) if "xsagpt." in name]
    others = {layer_of(name) for name in names} - {own, None}
    return sorted(other for other in others if LEVEL[other] <= LEVEL[own])


def test_packages_import_only_downwards():
    # The files at the top that ship. Any others there are users' ideas.
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    files = [ROOT / name for name in build["targets"]["wheel"]["force-include"]]
    files += [file for name in FOLDERS for file in (ROOT / name).rglob("*.py")]
    found = {}
    for file in files:
        parts = file.relative_to(ROOT).with_suffix("").parts
        module = "xsagpt." + ".".join(parts).removeprefix("xsagpt.")
        if module != "xsagpt.__init__" and (upward := upward_imports(module, file.read_bytes())):
            found[module] = upward
    assert len(files) > 100 and found == {}


def test_an_upward_import_is_seen_wherever_it_stands():
    source = "from xsagpt import files\ndef f():\n    from xsagpt.training import costs\n"
    assert upward_imports("xsagpt.runs.record", source) == ["training"]
    assert upward_imports("xsagpt.net.rules", "from ..model import GPT") == ["model"]


def test_no_module_lies_loose():
    assert {file.name for file in ROOT.glob("xsagpt/*.py")} == {"__init__.py", "__main__.py"}
