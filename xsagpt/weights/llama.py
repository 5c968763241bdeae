"""Llama, and the models that share its layout, as transformers stores them."""

import json
import math
import re
from typing import Any

import torch
from torch import Tensor

from xsagpt.console import UserError
from xsagpt.model import GPTConfig

# Every key of config.json must be in one of the four tables below, or the model is refused.
# The keys that are read, and the types that their values may have.
WHOLE, NUMBER, OPTIONAL, FLAG = (int,), (int, float), (int, type(None)), (bool,)
READ: dict[str, tuple[type, ...]] = {
    "model_type": (str,),
    "vocab_size": WHOLE,
    "num_hidden_layers": WHOLE,
    "num_attention_heads": WHOLE,
    "num_key_value_heads": OPTIONAL,
    "hidden_size": WHOLE,
    "head_dim": OPTIONAL,
    "intermediate_size": WHOLE,
    "max_position_embeddings": WHOLE,
    "rms_norm_eps": NUMBER,
    "tie_word_embeddings": FLAG,
    "attention_bias": FLAG,
    "mlp_bias": FLAG,
    "sliding_window": OPTIONAL,
    "rope_theta": NUMBER,
}
# Those of rope_type=llama3, in the order of model.py's rope_scaling.
SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# Any other value asks for something that model.py does not have.
ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (None, 1.0),
    "rope_interleaved": (None, False),
    "use_mrope": (None, False),
    "use_sliding_window": (None, False),
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "pruned_heads": ({},),
    "quantization_config": (None,),
    "auto_map": (None,),
}
# These change no logit of a model that is being evaluated.
HARMLESS = {
    *("_name_or_path", "_commit_hash", "transformers_version", "transformers.js_config"),
    *("unsloth_fixed", "unsloth_version", "is_llama_config", "id2label", "label2id"),
    *("problem_type", "dtype", "torch_dtype", "use_cache", "return_dict", "pretraining_tp"),
    *("output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("_attn_implementation_autoset", "_flash_attn_2_enabled", "gradient_checkpointing"),
    *("initializer_range", "attention_dropout", "max_window_layers"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),  # saved.py reads the special tokens
}
# The families, and what transformers takes for a key that config.json leaves out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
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


def unusable(c: dict[str, Any], read: dict[str, Any], only: dict[str, Any]) -> list[str]:
    """Each key=value that is neither read nor known to be harmless."""

    def usable(key: str, value: Any) -> bool:
        if key in only:
            return value in only[key]
        if isinstance(value, float) and not math.isfinite(value):
            return False
        return type(value) in read.get(key, ()) or key in HARMLESS

    return [f"{key}={json.dumps(value)[:60]}" for key, value in c.items() if not usable(key, value)]


def take_rope(c: dict[str, Any]) -> tuple[tuple[float, ...], list[str]]:
    """Takes RoPE's table out of `c`, and leaves its rope_theta there. transformers 4 calls it
    rope_scaling, and 5 rope_parameters. Returns the scaling, and what cannot be used."""
    tables = {key: table for key in ("rope_scaling", "rope_parameters") if (table := c.pop(key, 0))}
    if not all(isinstance(table, dict) for table in tables.values()):
        return (), unusable(tables, {}, {})
    rope: dict[str, Any] = next(iter(tables.values()), {})
    if any(table != rope for table in tables.values()):
        return (), ["rope_scaling and rope_parameters that differ"]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        return (), [f"rope_scaling of rope_type={kind}"]
    numbers = SCALING if kind == "llama3" else ()
    read = dict.fromkeys([*numbers, "rope_theta"], NUMBER)
    only = {"rope_type": (kind,), "type": (kind,), "partial_rotary_factor": (None, 1.0)}
    if wrong := unusable(dict.fromkeys(numbers) | rope, read, only):
        return (), [f"rope_scaling of rope_type={kind} with {', '.join(wrong)}"]
    c["rope_theta"] = rope.get("rope_theta", c.get("rope_theta", 10000))
    return tuple(float(rope[key]) for key in numbers), []


def llama_config(name: str, stored: dict[str, Any]) -> GPTConfig:
    family = stored["model_type"]
    c: dict[str, Any] = DEFAULTS[family] | stored
    scaling, refused = take_rope(c)
    window = c.get("sliding_window") if family == "mistral" else None
    layers = c["num_hidden_layers"] if type(c.get("num_hidden_layers")) is int else 0
    names = [f"{family.title()}ForCausalLM"], ["LLaMAForCausalLM"]
    only = ONLY | {
        "architectures": (None, *names),
        "layer_types": (None, ["sliding_attention" if window else "full_attention"] * layers),
    }
    if family == "llama":  # Qwen's has no effect without use_sliding_window
        only["sliding_window"] = (None,)
    else:
        only |= {"attention_bias": (False, family == "qwen2"), "mlp_bias": (False,)}
    refused += unusable(c, READ, only)
    if family == "llama" and c.get("attention_bias", False) != c.get("mlp_bias", False):
        refused.append("attention_bias and mlp_bias that differ")
    if refused:
        raise UserError(
            f"the config.json of {name} has {'; '.join(refused)[:400]}. xsagpt does not have "
            "that, or does not know it to be harmless. If you know that a key changes nothing, "
            "delete it in a copy of the folder."
        )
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
            rope_base=float(c["rope_theta"]),
            rope_scaling=scaling,
            norm_eps=c.get("rms_norm_eps", 1e-6),
            tie_head=c.get("tie_word_embeddings", False),
            bias=c.get("mlp_bias", False),
            qkv_bias=family == "qwen2",
            window=window,
            qk_norm=family == "qwen3",
            norm="rms",
            mlp="swiglu",
            embed_norm=False,
        )
    except (KeyError, ValueError, ZeroDivisionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"the config.json of {name} cannot be used: {problem}") from None


def llama_weights(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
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
