"""What an export's folder holds, as xsagpt wrote it or as transformers saved it again."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from xsagpt import tokenizer_files
from xsagpt.files import read_json


def exported_weights(folder: Path) -> dict[str, Tensor]:
    whole = folder / "model.safetensors"
    index = {} if whole.exists() else read_json(folder / "model.safetensors.index.json")
    shards = index.get("weight_map")
    files = sorted({folder / name for name in shards.values()}) if shards else [whole]
    stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
    return {name.removeprefix("gpt."): tensor for name, tensor in stored.items()}


def exported_tokenizer(folder: Path, name: str) -> str:
    """transformers rewrites a tokenizer.json as it saves it, which changes its name."""
    own, file = tokenizer_files.parse(name), folder / tokenizer_files.FILE
    if own and file.is_file():
        found = tokenizer_files.read(file)
        if found.eot == own.eot and found.size <= own.size:
            return str(found._replace(size=own.size))
    return name
