"""Write a model as a folder that transformers loads where xsagpt is not installed.

xsagpt export out/xsa exported/xsa
AutoModelForCausalLM.from_pretrained("exported/xsa", trust_remote_code=True)
"""

import json
import os
import shutil
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from xsagpt.net.initial import unsaved
from xsagpt.runs import identity
from xsagpt.runs.checkpoint import weights
from xsagpt.settings.arguments import read_model_arguments
from xsagpt.source import paths
from xsagpt.system.console import UserError, table, waiting
from xsagpt.system.files import write_atomic, write_json
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer import Tokenizer, byte_spelling
from xsagpt.weights import exported_code
from xsagpt.weights.load import EXPORT_FORMAT, SavedModel

END = "<|endoftext|>"


def last_merge(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """The two tokens that make this one: BPE on its bytes, stopped one merge short."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        i = min(range(len(parts) - 1), key=lambda i: ranks.get(parts[i] + parts[i + 1], len(ranks)))
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """In the format of the `tokenizers` library."""
    if tokenizer.file:
        return json.loads(tokenizer_files.content(tokenizer.file))
    main: dict[str, Any] = {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}}
    vocab, merges = tokenizer.ids, []
    if not tokenizer.alphabet:
        ranks = {tokenizer.decode_bytes([i]): i for i in range(tokenizer.eot)}
        spelling = byte_spelling()

        def spell(token: bytes) -> str:
            return token.decode("latin-1").translate(spelling)

        vocab = {spell(token): i for token, i in ranks.items()} | {END: tokenizer.eot}
        merges = [list(map(spell, last_merge(token, ranks))) for token in ranks if len(token) > 1]
        by_byte = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        main |= {"pre_tokenizer": by_byte, "decoder": by_byte}
    return main | {"model": {"type": "BPE", "vocab": vocab, "merges": merges}}


def describe_tokenizer(tokenizer: Tokenizer, block_size: int) -> dict[str, Any]:
    """The content of its two files, by their names."""
    _, bos, eos, pad = tokenizer.roles

    def spelled(i: int) -> str:
        if tokenizer.file:
            return tokenizer.theirs.id_to_token(i)
        return tokenizer.alphabet[i] if tokenizer.alphabet else END

    named = {"bos_token": bos, "eos_token": eos, "pad_token": eos if pad is None else pad}
    return {
        "tokenizer.json": tokenizer_json(tokenizer),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{key: spelled(i) for key, i in named.items() if i is not None},
            "padding_side": "left",
            "model_max_length": block_size,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    }


def special_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """`generate` feeds the padding to the model, so it must be an id that the model has."""
    stops, bos, eos, pad = tokenizer.roles
    fillers = [i for i in (pad, eos, *stops, tokenizer.eot) if i is not None]
    return {
        "bos_token_id": tokenizer.eot if bos is None else bos,
        "eos_token_id": stops[0] if len(stops) == 1 else list(stops) or eos,
        "pad_token_id": next(i for i in fillers if i < tokenizer.vocab_size),
    }


def model_card(source: SavedModel, network: dict[str, Any], name: str, parameters: int) -> str:
    facts = {"parameters": f"{parameters:,}", "tokenizer": source.tokenizer.split(":")[0]}
    if tokenizer_files.parse(source.tokenizer):
        facts["tokenizer"] = tokenizer_files.FILE
    if source.record:
        settings = source.record["settings"]
        data = source.record["data"]["hub"] or [Path(settings["dataset"]).name]  # no local path
        facts["data"] = " ".join(filter(None, data))
        facts["tokens trained on"] = f"{source.step * settings['tokens_per_step']:,}"
    return f"""---
library_name: transformers
pipeline_tag: text-generation
tags: [xsagpt]
---
# {name}

A GPT exported by xsagpt, with the settings below. It is a base model: it continues text, and
follows no instructions.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("{name}", trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained("{name}", trust_remote_code=True)
```

{table(["setting", "value"], (facts | network).items())}
"""


@waiting("exporting")
def export(source: SavedModel, target: Path) -> None:
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} is not an empty folder. Nothing was changed.")
    model, tokenizer = source.load(), source.codec
    sources = exported_code.files_for(source.config)
    network = asdict(model.config)
    network |= paths.with_files(network, exported_code.public_names(source.config))
    special = special_ids(tokenizer)
    config = {
        "format": EXPORT_FORMAT,
        "model_type": "xsagpt",
        "architectures": ["XsagptForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_xsagpt.XsagptConfig",
            "AutoModelForCausalLM": "modeling_xsagpt.XsagptForCausalLM",
        },
        "model": network,
        "code": identity.identify(model.config) | {"config": network, "ideas": {}},
        "tokenizer": source.tokenizer,
        "vocab_size": model.config.vocab_size,
        "max_position_embeddings": model.config.block_size,
        "tie_word_embeddings": len(model.state_dict()) > len(weights(model)),
        # Under transformers' names, for tools that read them.
        "hidden_size": model.config.n_embd,
        "intermediate_size": model.config.mlp_width or 4 * model.config.n_embd,
        "num_hidden_layers": model.config.n_layer,
        "num_attention_heads": model.config.n_head,
        "num_key_value_heads": model.config.kv_heads,
        "head_dim": model.config.head_size,
        **special,
    }
    files = {"config.json": config, "generation_config.json": source.sampling | special}
    files |= describe_tokenizer(tokenizer, model.config.block_size)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        for name, content in files.items():
            write_json(partial / name, content)
        # transformers builds the network with no values at all, so constants are saved too.
        constants = dict(model.named_buffers()) | unsaved(model)
        tensors = {name: tensor.clone().contiguous() for name, tensor in constants.items()}
        tensors |= dict(model.named_parameters())
        save_file(tensors, partial / "model.safetensors", {"format": "pt"})
        shutil.copymode(partial / "config.json", partial / "model.safetensors")
        for name, text in sources.items():
            write_atomic(partial / name, text)
        count = sum(p.numel() for p in model.parameters())
        (partial / "README.md").write_text(model_card(source, network, target.name, count), "utf-8")
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def main(argv: Sequence[str]) -> None:
    names, _ = read_model_arguments(Namespace, argv, __doc__)  # it has no flags
    if len(names) != 2:
        raise UserError("export takes a model and a new folder: xsagpt export RUN DIR")
    export(SavedModel(names[0]), Path(names[1]).expanduser().resolve())
    print(f"exported {names[0]} to {names[1]}")
