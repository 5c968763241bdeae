"""Tiny checkpoints of Llama's family, as transformers saves them."""

import json
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from tokenizers import processors

from tests.vocabularies import byte_level, saved

SHAPE = {"vocab_size": 310, "hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}


def pretrained(family="Llama", shard="1GB", **settings):
    """Saved in theirs/."""
    config = getattr(transformers, f"{family}Config")(**SHAPE | settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    with torch.no_grad():
        for p in model.parameters():
            p += 0.2 * torch.randn_like(p)
    model.save_pretrained("theirs", max_shard_size=shard)
    return model


def read(path):
    return json.loads(Path(path).read_text())


def edit_config(file="config.json", **changes):
    path = Path("theirs", file)
    path.write_text(json.dumps((read(path) if path.exists() else {}) | changes))


def chat_model(says):
    """It follows each token of `says` with the next. Of its special tokens, the names mislead:
    <|halt|> and <|eom|> stop it, and <|im_end|> does not."""
    tokenizer = byte_level(("<|begin|>", "<|halt|>", "<|eom|>", "<|im_end|>"))
    begin = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 0)])
    tokenizer.post_processor = begin
    model, ids = pretrained(bos_token_id=0, eos_token_id=1), list(map(tokenizer.token_to_id, says))
    with torch.no_grad():
        for name, p in model.named_parameters():
            p.fill_("norm" in name)
        for channel, (token, following) in enumerate(pairwise(ids)):
            model.model.embed_tokens.weight[token, channel] = 1
            model.lm_head.weight[following, channel] = 20
    model.save_pretrained("theirs")
    saved(tokenizer, "theirs/tokenizer.json")
    edit_config("generation_config.json", eos_token_id=[1, 2], repetition_penalty=1.1)
    halt = {"__type": "AddedToken", "content": "<|halt|>"}
    edit_config("tokenizer_config.json", bos_token="<|begin|>", eos_token=halt)
