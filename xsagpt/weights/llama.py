"""Llama, and the models that share its layout, as transformers stores them."""

import json
import math
import re
from typing import Any

import torch
from torch import Tensor

WHOLE, NUMBER, OPTIONAL, FLAG = (int,), (int, float), (int, type(None)), (bool,)
# Every key of config.json must be in READ, ONLY or HARMLESS, or the model is refused.
# Their key -> our setting, and the types that its value may have.
READ = {
    "vocab_size": ("vocab_size", WHOLE),
    "num_hidden_layers": ("n_layer", WHOLE),
    "num_attention_heads": ("n_head", WHOLE),
    "num_key_value_heads": ("n_kv_head", OPTIONAL),
    "hidden_size": ("n_embd", WHOLE),
    "head_dim": ("head_dim", OPTIONAL),
    "intermediate_size": ("mlp_width", WHOLE),
    "max_position_embeddings": ("block_size", WHOLE),
    "rms_norm_eps": ("norm_eps", NUMBER),
    "tie_word_embeddings": ("tie_head", FLAG),
    "mlp_bias": ("bias", FLAG),
    "sliding_window": ("window", OPTIONAL),
    "rope_theta": ("rope_base", NUMBER),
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
    *("initializer_range", "attention_dropout", "max_window_layers", "model_type"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),  # saved.py reads the special tokens
}
# What transformers takes for a key that config.json leaves out: in general, and by family.
DEFAULTS: dict[str, Any] = {"rms_norm_eps": 1e-6, "rope_theta": 10000, "tie_word_embeddings": False}
DEFAULTS |= {"mlp_bias": False, "attention_bias": False, "max_position_embeddings": 32768}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 2**17, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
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


def refuse_unusable(c: dict[str, Any], types: dict[str, Any], only: dict[str, Any]) -> None:
    """A ValueError names each key that is neither read nor known to be harmless."""

    def usable(key: str, value: Any) -> bool:
        if key in only:
            return value in only[key]
        if isinstance(value, float) and not math.isfinite(value):
            return False
        return type(value) in types.get(key, ()) or key in HARMLESS

    if refused := [f"{k}={json.dumps(v)[:60]}" for k, v in c.items() if not usable(k, v)]:
        raise ValueError(
            f"it has {'; '.join(refused)[:400]}. xsagpt does not have that, or does not know it to "
            "be harmless. If you know that a key changes nothing, delete it in a copy of the folder"
        )


def rope_scaling(rope: dict[str, Any]) -> tuple[float, ...]:
    scaled = rope.get("rope_type", rope.get("type")) == "llama3"
    numbers, kind = (SCALING, "llama3") if scaled else ((), "default")
    only = {"rope_type": (kind,), "type": (kind,), "partial_rotary_factor": (None, 1.0)}
    types = dict.fromkeys([*numbers, "rope_theta"], NUMBER)
    refuse_unusable(dict.fromkeys(numbers) | rope, types, only)
    return tuple(float(rope[key]) for key in numbers)


def settings_from(stored: dict[str, Any]) -> dict[str, Any]:
    family = stored["model_type"]
    c: dict[str, Any] = dict.fromkeys(READ) | DEFAULTS | FAMILIES[family] | stored
    # RoPE's table, under its name in transformers 4 or in 5.
    rope = dict(c.get("rope_scaling") or c.get("rope_parameters") or {})
    c["rope_theta"] = rope.get("rope_theta", c["rope_theta"])
    if family.startswith("qwen"):
        c["sliding_window"] = None  # it has no effect without use_sliding_window
    layer = "sliding_attention" if c["sliding_window"] else "full_attention"
    only = dict(ONLY)
    only["rope_scaling"] = only["rope_parameters"] = None, {}, rope
    only["architectures"] = None, [f"{family.title()}ForCausalLM"], ["LLaMAForCausalLM"]
    only["layer_types"] = None, [layer] * len(c.get("layer_types") or ())
    if family == "llama":
        only |= {"attention_bias": (c["mlp_bias"],), "sliding_window": (None,)}
    else:
        only |= {"attention_bias": (False, family == "qwen2"), "mlp_bias": (False,)}
    refuse_unusable(c, {key: types for key, (_, types) in READ.items()}, only)
    return {ours: c[key] for key, (ours, _) in READ.items()} | {
        "head_dim": c["head_dim"] or c["hidden_size"] // c["num_attention_heads"],
        "rope_base": float(c["rope_theta"]),
        "rope_scaling": rope_scaling(rope),
        "qkv_bias": family == "qwen2",
        "qk_norm": family == "qwen3",
        "norm": "rms",
        "mlp": "swiglu",
        "embed_norm": False,
    }


def weights_from(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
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
