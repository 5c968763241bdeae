"""OpenAI's GPT-2 weights."""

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


def gpt2_config(name: str) -> GPTConfig:
    return GPTConfig(**CLASSIC | GPT2[name], bias=True, gelu="tanh")


def gpt2_weights(name: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download

    try:
        stored = load_file(hf_hub_download(f"openai-community/{name}", "model.safetensors"))
    except Exception as error:  # the hub's client raises many kinds
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"openai-community/{name} could not be downloaded: {reason}") from None
    return {
        f"transformer.{key.removeprefix('transformer.')}": w.T
        if ".c_" in key and w.dim() == 2
        else w
        for key, w in stored.items()
        if not key.endswith(MASKS)
    }
