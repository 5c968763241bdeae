"""Pre-train GPTs with different attention mechanisms, and find out which is better."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from xsagpt import pinned
from xsagpt.legacy import moved

if TYPE_CHECKING:
    from xsagpt.model import GPT

__version__ = "0.3.0"

# In a clone, model.py and the scripts sit one folder up. A wheel has them in this folder.
if not (Path(__file__).parent / "model.py").exists():
    __path__.append(str(Path(__file__).parent.parent))
sys.meta_path[:0] = [pinned.Finder, moved.Finder]


def load(model: str | Path, device: str = "cpu") -> "GPT":
    """A run, one of its checkpoints, an export, a GPT-2 name, nanoGPT's ckpt.pt, or a Llama-family
    model's folder or owner/name; in eval mode."""
    from xsagpt.weights.load import load_model  # not at the top: data workers must not import torch

    return load_model(model, device)[0]
