"""The weights in an export's folder, as xsagpt wrote them or as transformers saved them again."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from xsagpt.files import read_json


def exported_weights(folder: Path) -> dict[str, Tensor]:
    whole = folder / "model.safetensors"
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
    files = sorted({folder / name for name in shards.values()}) if shards else [whole]
    stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
    return {name.removeprefix("gpt."): tensor for name, tensor in stored.items()}
