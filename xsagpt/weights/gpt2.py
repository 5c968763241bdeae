"""GPT-2 as transformers stores it."""

from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from xsagpt.tokens import tokenizer_files
from xsagpt.weights.llama import OPTIONAL, refuse_unusable

# OpenAI's models, as their config.json has them.
GPT2 = {
    "gpt2": {"n_layer": 12, "n_head": 12, "n_embd": 768},
    "gpt2-medium": {"n_layer": 24, "n_head": 16, "n_embd": 1024},
    "gpt2-large": {"n_layer": 36, "n_head": 20, "n_embd": 1280},
    "gpt2-xl": {"n_layer": 48, "n_head": 25, "n_embd": 1600},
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


def settings_from(stored: dict[str, Any]) -> dict[str, Any]:
    known = {key: value for key, value in stored.items() if key in SIZES or key in ONLY}
    refuse_unusable(known, dict.fromkeys(SIZES, OPTIONAL), ONLY)
    return {
        **CLASSIC,
        **GPT2["gpt2"],
        **{ours: stored[key] for key, ours in SIZES.items() if stored.get(key) is not None},
        "bias": True,
        "gelu": GELU[stored.get("activation_function", "gelu_new")],
        "norm_eps": stored.get("layer_norm_epsilon", 1e-5),
        "tie_head": stored.get("tie_word_embeddings", True),
    }


def weights_from(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Their projections are stored transposed, and some files leave out the prefix."""
    weights = {}
    for key, w in theirs.items():
        name = key if key.startswith(("transformer.", "lm_head.")) else f"transformer.{key}"
        if not key.endswith(MASKS):
            weights[name] = w.T if ".c_" in key and w.dim() == 2 else w
    return weights


def download(name: str) -> dict[str, Tensor]:
    path = tokenizer_files.download(f"openai-community/{name}", "model.safetensors")
    return weights_from(load_file(path))
