"""Llama, and the models that share its layout, as transformers stores them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xsagpt import tokenizer_files
from xsagpt.console import UserError
from xsagpt.files import read_json
from xsagpt.model import GPTConfig
from xsagpt.weights.saved import exported_weights

# What transformers takes for a key that config.json leaves out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
# Any other value, unless it is null, asks for something that model.py does not have.
ONLY = {
    "hidden_act": "silu",
    "rope_type": "default",
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "use_sliding_window": False,
    "quantization_config": None,
    "auto_map": None,
}
NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    "model.norm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn": "attn",
    "o_proj": "c_proj",
    "gate_proj": "c_gate",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


def llama_config(name: str, stored: dict[str, Any]) -> GPTConfig:
    family = stored.get("model_type")
    if family not in DEFAULTS:
        raise UserError(
            f"{name} has model_type={family}, which is not one of {', '.join(DEFAULTS)}"
        )
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    c: dict[str, Any] = DEFAULTS[family] | stored | {"rope_type": rope.get("type")} | rope
    lacking = [f"{key}={c[key]}" for key, only in ONLY.items() if c.get(key) not in (None, only)]
    if c["rope_type"] not in (None, "default"):
        lacking = [f"rope_scaling ({item})" if "rope_type" in item else item for item in lacking]
    if bool(c.get("attention_bias")) != bool(c.get("mlp_bias")):
        lacking.append("attention_bias and mlp_bias that differ")
    if lacking:
        raise UserError(f"{name} needs what xsagpt does not have: {'; '.join(lacking)[:300]}")
    try:
        return GPTConfig(
            vocab_size=c["vocab_size"],
            n_layer=c["num_hidden_layers"],
            n_head=c["num_attention_heads"],
            n_kv_head=c.get("num_key_value_heads"),
            n_embd=c["hidden_size"],
            head_dim=c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"],
            mlp_width=c["intermediate_size"],
            block_size=c["max_position_embeddings"],
            rope_base=float(c.get("rope_theta", 10000)),
            norm_eps=c.get("rms_norm_eps", 1e-6),
            tie_head=c.get("tie_word_embeddings", False),
            bias=bool(c.get("attention_bias")),
            window=c["sliding_window"] if family == "mistral" else None,
            qk_norm=family == "qwen3",
            norm="rms",
            mlp="swiglu",
            embed_norm=False,
        )
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"the config.json of {name} cannot be used: {problem}") from None


def our_weights(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    pattern = "|".join(map(re.escape, NAMES))
    weights = {
        re.sub(pattern, lambda match: NAMES[match[0]], name): tensor
        for name, tensor in theirs.items()
        if not name.endswith("rotary_emb.inv_freq")  # early files hold RoPE's angles
    }
    for query in [name for name in weights if ".q_proj." in name]:
        parts = [query.replace("q_proj", f"{letter}_proj") for letter in "qkv"]
        if all(part in weights for part in parts):
            weights[query.replace("q_proj", "c_attn")] = torch.cat([weights.pop(p) for p in parts])
    return weights


class Llama:
    """In a folder, or on the hub. The weights are downloaded only once they are needed."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(name).expanduser()
        self.revision: str | None = None
        if not self.folder.is_dir():
            self.folder = tokenizer_files.download(name, "config.json").parent
            self.revision = self.folder.name  # the hub's cache has a folder for each commit
        self.config = llama_config(name, read_json(self.folder / "config.json"))

    def file(self, name: str) -> Path | None:
        """None if the model has no such file."""
        if self.revision:
            with suppress(tokenizer_files.NoSuchFile):
                return tokenizer_files.download(self.name, name, self.revision)
        return self.folder / name if (self.folder / name).is_file() else None

    def tokenizer(self) -> str:
        size, file = self.config.vocab_size, self.file(tokenizer_files.FILE)
        if file is None:  # it still gives logits
            return str(tokenizer_files.Name(size, size - 1, tokenizer_files.MISSING))
        found = tokenizer_files.read(file)
        if found.size > size:
            raise UserError(
                f"the tokenizer of {self.name} needs {found.size:,} ids, with one to part "
                f"documents, but the model has {size:,}"
            )
        return str(found._replace(size=size))

    def weights(self) -> dict[str, Tensor]:
        if not self.file("model.safetensors"):
            if not (index := self.file("model.safetensors.index.json")):
                raise UserError(f"{self.name} holds no model.safetensors. Pickles are not read.")
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                if not self.file(shard):
                    raise UserError(f"{self.name} lacks {shard}")
        return our_weights(exported_weights(self.folder))
