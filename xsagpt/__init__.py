"""Pre-train GPTs, and find out whether a change to one helps."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xsagpt.model import GPT

__version__ = "0.4.0"

# In a clone, model.py and the scripts sit one folder up. A wheel has them in this folder.
PACKAGE = Path(__file__).parent
TOP = PACKAGE if (PACKAGE / "model.py").exists() else PACKAGE.parent
if TOP != PACKAGE:
    __path__.append(str(TOP))

# A run or an export, whose copy of the network is imported instead. Or "current": today's code is
# used even with weights and results that other code made.
CODE_VARIABLE, CURRENT = "XSAGPT_CODE", "current"


def chosen_code() -> Path | None:
    if (choice := os.environ.get(CODE_VARIABLE, "")) in ("", CURRENT):
        return None
    path = Path(choice).expanduser().absolute()
    path = path.parent if path.name == "model.py" else path
    for folder in (path / "code", path):
        if (folder / "model.py").is_file():
            return folder
    raise SystemExit(f"error: {CODE_VARIABLE}={choice} holds no model.py, nor a code/model.py")


if CHOSEN := chosen_code():
    # Up to 0.3.0 the copy lay beside config.json. Today's trainer cannot drive its model.py, so it
    # comes last, where only its ideas are found. The fingerprint then says whether that will do.
    __path__.insert(len(__path__) if (CHOSEN / "config.json").exists() else 0, str(CHOSEN))


def load(model: str | Path, device: str = "cpu") -> "GPT":
    """A run, one of its checkpoints, an export, nanoGPT's ckpt.pt, or the folder or the name of a
    model of GPT-2's or Llama's family; in eval mode."""
    from xsagpt.weights.load import SavedModel  # not at the top: data workers must not import torch

    return SavedModel(model).load(device)
