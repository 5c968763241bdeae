"""GPT-2: OpenAI's four models by their names, and any other as transformers stores it."""

import json
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from xsagpt.console import UserError
from xsagpt.model import GPTConfig

GPT2: dict[str, dict[str, Any]] = {
    name: {"n_layer": layers, "n_head": width // 64, "n_embd": width}
    for name, layers, width in [
        ("gpt2", 12, 768),
        ("gpt2-medium", 24, 1024),
        ("gpt2-large", 36, 1280),
        ("gpt2-xl", 48, 1600),
    ]
}


CLASSIC: dict[str, Any] = {"pos_emb": "learned", "embed_norm": False}


MASKS = (".attn.bias", ".attn.masked_bias")  # causal masks, stored as if they were weights

GELU = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "exact"}
# Keys of config.json for which any other value asks for something that model.py does not have.
ONLY: dict[str, tuple[Any, ...]] = {
    "activation_function": tuple(GELU),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
    "quantization_config": (None,),
    "auto_map": (None,),
}
# Their key -> our setting. The default of each is that of the smallest model.
SIZES = {key: key for key in ("vocab_size", "n_layer", "n_head", "n_embd")}
SIZES |= {"n_positions": "block_size", "n_inner": "mlp_width"}
SIZES |= {"num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
SIZES |= {"hidden_size": "n_embd", "max_position_embeddings": "block_size"}


def gpt2_config(name: str) -> GPTConfig:
    return GPTConfig(**CLASSIC | GPT2[name], bias=True, gelu="tanh")


def gpt2_weights(name: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download

    try:
        stored = load_file(hf_hub_download(f"openai-community/{name}", "model.safetensors"))
    except Exception as error:  # the hub's client raises many kinds
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"openai-community/{name} could not be downloaded: {reason}") from None
    return weights_from(stored)


def config_from(name: str, stored: dict[str, Any]) -> GPTConfig:
    sizes = {key: stored[key] for key in SIZES if stored.get(key) is not None}
    refused = [key for key in ONLY if key in stored and stored[key] not in ONLY[key]]
    if refused := refused + [key for key, size in sizes.items() if type(size) is not int]:
        said = "; ".join(f"{key}={json.dumps(stored[key])[:60]}" for key in refused)
        raise UserError(f"the config.json of {name} has {said}. xsagpt does not have that.")
    settings = CLASSIC | GPT2["gpt2"] | {SIZES[key]: size for key, size in sizes.items()}
    settings["gelu"] = GELU[stored.get("activation_function", "gelu_new")]
    settings["norm_eps"] = stored.get("layer_norm_epsilon", 1e-5)
    try:
        return GPTConfig(**settings, bias=True, tie_head=stored.get("tie_word_embeddings", True))
    except (TypeError, ValueError) as error:
        raise UserError(f"the config.json of {name} cannot be used: {error}") from None


def weights_from(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Their projections are stored transposed, and some files leave out the prefix."""
    weights = {}
    for key, w in theirs.items():
        name = key if key.startswith(("transformer.", "lm_head.")) else f"transformer.{key}"
        if not key.endswith(MASKS):
            weights[name] = w.T if ".c_" in key and w.dim() == 2 else w
    return weights
