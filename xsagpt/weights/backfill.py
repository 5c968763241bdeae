"""Take the fingerprint of a run of the first release whose model.py had been edited.

python -m xsagpt fingerprint out/study/*/

This executes the model.py in each folder, so use it only on runs that you trust.
"""

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from types import ModuleType

from xsagpt.checks import fingerprint
from xsagpt.runs import identity
from xsagpt.runs.upgrade import upgraded
from xsagpt.settings.arguments import read_model_arguments
from xsagpt.system.console import UserError
from xsagpt.system.files import file_digest, read_json, write_json
from xsagpt.tokens.tokenizer import vocab_size


def execute(path: Path) -> ModuleType:
    """As a package of its own, whose relative imports find the files beside it."""
    for name in [name for name in sys.modules if name.startswith("saved_model.")]:
        del sys.modules[name]  # another folder's
    module = sys.modules["saved_model"] = ModuleType("saved_model")
    vars(module).update(__package__="saved_model", __path__=[str(path.parent)])
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def backfill(folder: Path) -> identity.Finding:
    record = read_json(folder / "config.json")
    if "model_digest" not in record:
        raise UserError(f"{folder} holds no run and no export")
    if "code" not in record:
        copies = {file_digest(copy): copy for copy in folder.glob("model*.py")}
        if not (copy := copies.get(record["model_digest"])):
            raise UserError(f"{folder} lacks the model.py that it was trained with")
        stored = record.get("model") or record["settings"]
        stored = stored | {"vocab_size": vocab_size((record | stored)["tokenizer"])}
        try:
            saved = execute(copy)
            names = {field.name for field in fields(saved.GPTConfig)} & stored.keys()
            given = {
                n: tuple(stored[n]) if isinstance(stored[n], list) else stored[n] for n in names
            }
            for name, value in {"mlp_width": None, "n_kv_head": None, "end_of_text": -1}.items():
                setattr(saved.GPTConfig, name, value)  # later settings, which a trial reads
            config = saved.GPTConfig(**given)
        except Exception as error:  # the user's code, which may raise anything
            raise UserError(f"{copy} fails with {type(error).__name__}: {error}") from None
        code = {"config": asdict(config), "fingerprint": fingerprint.take(saved.GPT, config)}
        write_json(folder / "code.json", code)
    return identity.examine(upgraded(record, folder), folder)


def main(argv: Sequence[str]) -> None:
    for name in read_model_arguments(Namespace, argv, __doc__)[0]:  # it has no flags
        finding = backfill(Path(name).expanduser())
        print(f"{name}: {finding.reason or 'model.py computes what it was trained with'}")
