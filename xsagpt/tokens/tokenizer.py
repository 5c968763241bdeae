"""Text to token ids and back: GPT-2's BPE, its first 4,096 ranks, a small BPE of our own, bytes,
characters, or any tokenizer.json."""

import codecs
import difflib
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from xsagpt.system.console import SettingError, UserError
from xsagpt.system.files import cache_root, write_atomic
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer_files import Roles

# The last id is end-of-text.
VOCAB_SIZES = {"gpt2": 50257, "gpt2-4k": 4096, "python-1k": 1024, "bytes": 257}
# python-1k's tokens after the 256 bytes, by rank: a BPE of Python 3.11's source and its English.
PYTHON_1K = Path(__file__).with_name("vocabulary_1k.json")
VOCAB_REPO = "openai-community/gpt2"
VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"
NEGLIGIBLE = 0.001  # of a text's bytes, lost in tokenising it

# GPT-2 never merges across the start of whitespace, so a cut there changes no token.
SAFE_CUT = re.compile(r"(?<=\S)[ \n]")
BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")  # others do, as in ".\n"
PIECE = 2**15  # characters per call: tiktoken's regex overflows its stack on far longer runs


def split_safely(text: str, safe: re.Pattern[str] = SAFE_CUT) -> Iterator[str]:
    """Pieces of at most 2 * PIECE characters. Only a run with no safe cut is cut anywhere."""
    start = 0
    while len(text) - start > 2 * PIECE:
        cut = safe.search(text, start + PIECE, start + 2 * PIECE)
        end = cut.start() if cut else start + 2 * PIECE
        yield text[start:end]
        start = end
    yield text[start:]


def alphabet(name: str) -> str:
    """A character tokenizer is named chars: and then its characters, percent-encoded."""
    return unquote(name.removeprefix("chars:")) if name.startswith("chars:") else ""


def learned_size(name: str) -> int:
    """bpe-8000 is a vocabulary that a run learns for itself. 0 for any other name."""
    return int(name[4:]) if re.fullmatch(r"bpe-[0-9]+", name) else 0


def identify(setting: str) -> str:
    """The name under which runs and caches know what the `tokenizer` setting means."""
    if setting in VOCAB_SIZES or alphabet(setting) or tokenizer_files.parse(setting):
        return setting
    if found := tokenizer_files.find(setting):
        return str(found)
    close = difflib.get_close_matches(setting.lower(), VOCAB_SIZES, n=1)
    raise SettingError(
        f"tokenizer={setting} is not one of {', '.join(VOCAB_SIZES)}, nor a tokenizer.json that "
        f"exists, nor owner/name on the hub.{f' Did you mean {close[0]}?' if close else ''}"
    )


def vocab_size(name: str) -> int:
    if own := tokenizer_files.parse(name):
        return own.size
    return learned_size(name) or len(alphabet(name)) or VOCAB_SIZES[name]


def end_of_text(name: str) -> int:
    """The id that goes before each document."""
    if own := tokenizer_files.parse(name):
        return own.eot
    return max(0, alphabet(name).find("\n")) if alphabet(name) else vocab_size(name) - 1


def id_bytes(name: str) -> int:
    return 2 if vocab_size(name) <= 2**16 else 4


def byte_spelling() -> dict[int, int]:
    """vocab.json spells a printable byte as itself, and the others as U+0100 onwards."""
    hidden = [b for b in range(256) if b == 32 or not chr(b).isprintable()]
    return {b: 256 + i for i, b in enumerate(hidden)}


SPELLED_BYTES = {chr(byte_spelling().get(byte, byte)): byte for byte in range(256)}


def unspelled(token: str) -> bytes:
    return bytes(SPELLED_BYTES[char] for char in token)


class Tokenizer:
    def __init__(self, name: str, cache_dir: str | None = None) -> None:
        if learned_size(name):
            raise UserError(f"tokenizer={name} is learned by its run, and is not for text")
        self.name, self.cache_dir = tokenizer_files.without_roles(name), cache_dir
        self.vocab_size, self.alphabet = vocab_size(name), alphabet(name)
        self.eot, self.dtype = end_of_text(name), np.dtype(f"<u{id_bytes(name)}")
        self.ids = {char: i for i, char in enumerate(self.alphabet)}
        self.file = tokenizer_files.parse(name)

    @cached_property
    def theirs(self) -> Any:
        """The `tokenizers` library's object, if this is a tokenizer.json."""
        return self.file and tokenizer_files.load(tokenizer_files.content(self.file))

    @cached_property
    def start(self) -> list[int]:
        """What goes before a prompt: nothing, unless the tokenizer says so."""
        return tokenizer_files.own_start(self.theirs) if self.file else []

    @cached_property
    def roles(self) -> Roles:
        """A model's own special tokens. One that was trained here has end-of-text for each."""
        if self.file and self.file.roles:
            return self.file.roles
        patterns = tokenizer_files.DOCUMENT_ENDS + tokenizer_files.TURN_ENDS
        named = tokenizer_files.special_ids(self.theirs, patterns) if self.file else []
        return Roles(tuple(sorted({self.eot, *named})), self.eot, self.eot, self.eot)

    @cached_property
    def ends(self) -> set[int]:
        """The ids with which a model ends its text."""
        ids = [] if self.alphabet else [*self.roles.stops, self.roles.eos]
        return {i for i in ids if i is not None}

    @cached_property
    def unknown(self) -> int | None:
        """The id that stands for text which the vocabulary lacks, such as <unk>."""
        model = json.loads(tokenizer_files.content(self.file))["model"] if self.file else {}
        token = model.get("unk_token")
        return self.theirs.token_to_id(token) if token else model.get("unk_id")

    @cached_property
    def encoding(self) -> tiktoken.Encoding:
        ranks = {bytes([i]): i for i in range(256)}
        if self.name == "python-1k":
            for token in json.loads(PYTHON_1K.read_bytes()):
                ranks[unspelled(token)] = len(ranks)
        elif self.name != "bytes":
            vocabulary = json.loads(gpt2_vocabulary(self.cache_dir).read_bytes())
            ranks = {unspelled(token): i for token, i in vocabulary.items() if i < self.eot}
        special = {tokenizer_files.END_OF_TEXT: self.eot}
        return tiktoken.Encoding(
            self.name, pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special
        )

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        """The characters <|endoftext|> are ordinary text. `continued` text follows other text."""
        if self.file:
            parts = enumerate(split_safely(text, BETWEEN_WORDS))
            ids = [self.their_ids(part, continued or i > 0) for i, part in parts]
            if (last := max(max(part, default=0) for part in ids)) >= self.vocab_size:
                raise UserError(
                    f"the text holds {self.theirs.id_to_token(last)!r}, which has id {last}, but "
                    f"the model has only {self.vocab_size:,} ids"
                )
            return np.concatenate([np.array(part, self.dtype) for part in ids])
        if self.name == "bytes":
            return np.frombuffer(text.encode(), np.uint8).astype(np.uint16)
        if self.alphabet:
            if unknown := set(text) - self.ids.keys():
                raise UserError(f"the model's alphabet lacks the character {min(unknown)!r}")
            return np.array([self.ids[char] for char in text], np.uint16)
        encode = self.encoding.encode_to_numpy
        pieces = [encode(piece, disallowed_special=()) for piece in split_safely(text)]
        return np.concatenate(pieces, dtype=np.uint16, casting="unsafe")

    def their_ids(self, text: str, continued: bool) -> list[int]:
        """Many tokenizers put a space before a text. To avoid that in the middle of one, something
        that does not merge with it is put in front, and its ids are taken off."""

        def ids(text: str) -> list[int]:
            try:
                return self.theirs.encode(text, add_special_tokens=False).ids
            except Exception as error:  # the library raises bare Exceptions
                raise UserError(f"the tokenizer fails on {text[:40]!r}…: {error}") from None

        if continued:
            front = "a" if text[:1].isspace() else "\n"
            own, joined = ids(front), ids(front + text)
            if joined[: len(own)] == own:
                return joined[len(own) :]
        return ids(text)

    def their_bytes(self, i: int) -> bytes:
        """What one token stands for in the middle of a text. It may be part of a character."""
        token = self.theirs.id_to_token(i) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1])
        if "ByteLevel" in repr(self.theirs.decoder) and set(token) <= SPELLED_BYTES.keys():
            return unspelled(token)
        # A decoder drops spaces at the ends of a text, so the token goes between two others.
        before = self.decode([self.eot])
        after = self.decode([self.eot, self.eot]).removeprefix(before)
        whole = self.decode([self.eot, i, self.eot])
        return whole.removeprefix(before).removesuffix(after).encode()

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        if self.file:
            return b"".join(self.their_bytes(int(i)) for i in ids)
        if self.alphabet:
            return "".join(self.alphabet[i] for i in ids).encode()
        return self.encoding.decode_bytes([int(i) for i in ids])

    def decode(self, ids: Iterable[int], special: bool = True) -> str:
        """Without `special`, the special tokens of a tokenizer.json are left out."""
        if self.file:
            return self.theirs.decode([int(i) for i in ids], skip_special_tokens=not special)
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_stream(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """The text that `ids` add to a prompt, as they come. A token may end mid-character, and
        bytes that are no UTF-8 become U+FFFD."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(self.decode_bytes(prompt[-4:]))  # which may have begun a character
        yield from (decoder.decode(self.decode_bytes([i])) for i in ids)
        yield decoder.decode(b"", final=True)

    def distortion(self, texts: Iterable[str]) -> str | None:
        """Says how much of the texts' bytes their tokens do not stand for, unless that is next to
        nothing. What is lost costs a model no bits, so its bits per byte would be too low."""
        if not self.file:
            return None
        spelling = cache(lambda i: b"" if i == self.unknown else self.their_bytes(i))
        total = lost = added = 0
        for text in texts:
            given = Counter(text.encode().strip())  # many tokenizers put a space in front
            back = Counter(b"".join(map(spelling, self.encode(text).tolist())).strip())
            total += given.total()
            lost += (given - back).total()
            added += (back - given).total()
        if lost > NEGLIGIBLE * total:
            return f"the tokenizer drops, changes or does not know {lost / total:.1%} of the bytes"
        if total and added > NEGLIGIBLE * total:
            return f"the tokenizer's decoder adds {added / total:.1%} to the bytes"
        return None


def gpt2_vocabulary(cache_dir: str | None = None) -> Path:
    """The cached vocab.json, fetched if need be. Its ids are also the ranks of the merges."""
    path = cache_root(cache_dir) / "gpt2" / "vocab.json"

    def genuine(file: Path) -> bool:
        return file.exists() and hashlib.sha256(file.read_bytes()).hexdigest() == VOCAB_SHA256

    if not genuine(path):
        advice = (
            f"Copy the file vocab.json from https://huggingface.co/{VOCAB_REPO} to {path}, or use "
            "--tokenizer=bytes."
        )
        try:
            fetched = tokenizer_files.download(VOCAB_REPO, "vocab.json")
        except UserError as error:
            raise UserError(f"GPT-2's vocabulary is needed. {error} {advice}") from None
        if not genuine(fetched):
            raise UserError(f"{fetched} is not GPT-2's vocabulary. {advice}")
        write_atomic(path, fetched.read_bytes())
    return path
