"""Small tokenizer.json files, of the kinds that people use."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from tests.runs import documents


def byte_level(special=("<|endoftext|>", "<|im_end|>"), size=300):
    """As SmolLM's: end-of-text is id 0."""
    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = BpeTrainer(vocab_size=size, special_tokens=list(special), initial_alphabet=alphabet)
    tokenizer.train_from_iterator(documents(50), trainer)
    return tokenizer


def sentencepiece():
    """As Llama 2's: <s> and a space go before a text, and decoding takes the space off."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("▁", "merged_with_next"), pre_tokenizers.Split("\n", "isolated")]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    trainer = BpeTrainer(vocab_size=70, special_tokens=["<unk>", "<s>", "</s>"])
    tokenizer.train_from_iterator(documents(50), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def byte_fallback():
    """As Mistral's: what the vocabulary lacks is spelled in tokens such as <0xE9>."""
    stored = json.loads(sentencepiece().to_str())
    vocab, stored["model"]["byte_fallback"] = stored["model"]["vocab"], True
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    stored["decoder"]["decoders"].insert(1, {"type": "ByteFallback"})
    return Tokenizer.from_str(json.dumps(stored))


def letters(known, unknown=None):
    """A token for each known character. The others become `unknown`, or with none are dropped."""
    vocab = {token: i for i, token in enumerate(["<unk>", *known])}
    tokenizer = Tokenizer(models.BPE(vocab, [], unk_token=unknown, fuse_unk=True))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def wide():
    """Every word of the tests' text has an id past 65,536."""
    words = sorted({word for text in documents(200) for word in text.split()})
    names = ["<unk>", *(f"w{i}" for i in range(66_000)), *words]
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|end_of_text|>"])
    return tokenizer


def saved(tokenizer, path="tokenizer.json", pretty=False):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(path), pretty)
    return tokenizer
