"""Give runs of the first release the fingerprint that later runs take as they start.

python -m xsagpt fingerprint out/study/*/

This executes the model.py in each folder, so use it only on runs that you trust.
"""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from types import ModuleType

from xsagpt import cli
from xsagpt.arguments import read_model_arguments
from xsagpt.checks import fingerprint
from xsagpt.console import UserError
from xsagpt.files import read_json, write_json
from xsagpt.legacy import released
from xsagpt.runs import identity
from xsagpt.tokenizer import vocab_size


@dataclass
class Options:
    pass


def execute(path: Path) -> ModuleType:
    module = sys.modules["saved_model"] = ModuleType("saved_model")  # dataclasses look it up
    exec(compile(importlib.util.decode_source(path.read_bytes()), path, "exec"), vars(module))
    return module


def backfill(folder: Path) -> identity.Finding:
    record = read_json(folder / "config.json")
    if "model_digest" not in record:
        raise UserError(f"{folder} holds no run and no export")
    if "code" not in record:
        if not (copy := released.saved_model(record, folder)):
            raise UserError(f"{folder} lacks the model.py that it was trained with")
        stored = record.get("model") or record["settings"]
        stored = stored | {"vocab_size": vocab_size((record | stored)["tokenizer"])}
        try:
            saved = execute(copy)
            given = {
                field.name: stored[field.name]
                for field in fields(saved.GPTConfig)
                if field.name in stored
            }
            given = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}
            config = saved.GPTConfig(**given)
        except Exception as error:  # the user's code, which may raise anything
            raise UserError(f"{copy} fails with {type(error).__name__}: {error}") from None
        code = {"config": asdict(config), "fingerprint": fingerprint.take(saved.GPT, config)}
        write_json(folder / "code.json", code)
    return identity.examine(record, folder)


def main(argv: Sequence[str]) -> None:
    for name in read_model_arguments(Options, argv, __doc__)[0]:
        finding = backfill(Path(name).expanduser())
        print(f"{name}: {finding.reason or 'model.py computes what it was trained with'}")


if __name__ == "__main__":
    cli.run(main)
