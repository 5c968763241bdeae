"""Text to token ids and back: GPT-2's BPE, its first 4,096 ranks, bytes, or characters."""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import tiktoken
import tiktoken.load
from filelock import FileLock
from tiktoken_ext.openai_public import r50k_pat_str

from xsagpt.console import UserError
from xsagpt.files import cache_root, write_atomic

VOCAB_SIZES = {"gpt2": 50257, "gpt2-4k": 4096, "bytes": 257}  # the last id is end-of-text
VOCAB_REPO = "openai-community/gpt2"
VOCAB_URL = "https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/encoder.json"
VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"
DOWNLOAD_SECONDS = 30

# GPT-2 never merges across the start of whitespace, so a cut there changes no token.
SAFE_CUT = re.compile(r"(?<=\S)[ \n]")
PIECE = 2**15  # characters per call: tiktoken's regex overflows its stack on far longer runs


def split_safely(text: str) -> Iterator[str]:
    """Pieces of at most 2 * PIECE characters. Only a run with no safe cut is cut anywhere."""
    start = 0
    while len(text) - start > 2 * PIECE:
        cut = SAFE_CUT.search(text, start + PIECE, start + 2 * PIECE)
        end = cut.start() if cut else start + 2 * PIECE
        yield text[start:end]
        start = end
    yield text[start:]


def alphabet(name: str) -> str:
    """A character tokenizer is named chars: and then its characters, percent-encoded."""
    return unquote(name.removeprefix("chars:")) if name.startswith("chars:") else ""


def vocab_size(name: str) -> int:
    return len(alphabet(name)) or VOCAB_SIZES[name]


def byte_spelling() -> dict[int, int]:
    """vocab.json spells a printable byte as itself, and the others as U+0100 onwards."""
    hidden = [b for b in range(256) if b == 32 or not chr(b).isprintable()]
    return {b: 256 + i for i, b in enumerate(hidden)}


class Tokenizer:
    def __init__(self, name: str, cache_dir: str | None = None) -> None:
        self.name, self.cache_dir = name, cache_dir
        self.vocab_size, self.alphabet = vocab_size(name), alphabet(name)
        self.eot = max(0, self.alphabet.find("\n")) if self.alphabet else self.vocab_size - 1
        self.ids = {char: i for i, char in enumerate(self.alphabet)}

    @cached_property
    def encoding(self) -> tiktoken.Encoding:
        ranks = {bytes([i]): i for i in range(256)}
        if self.name != "bytes":
            to_bytes = {char: byte for byte, char in byte_spelling().items()}
            ranks = {
                token.translate(to_bytes).encode("latin-1"): rank
                for token, rank in json.loads(gpt2_vocabulary(self.cache_dir).read_bytes()).items()
                if rank < self.eot
            }
        return tiktoken.Encoding(
            self.name,
            pat_str=r50k_pat_str,
            mergeable_ranks=ranks,
            special_tokens={"<|endoftext|>": self.eot},
        )

    def encode(self, text: str) -> np.ndarray:
        """uint16 ids. The characters <|endoftext|> are ordinary text."""
        if self.name == "bytes":
            return np.frombuffer(text.encode(), np.uint8).astype(np.uint16)
        if self.alphabet:
            if unknown := set(text) - self.ids.keys():
                raise UserError(f"the model's alphabet lacks the character {min(unknown)!r}")
            return np.array([self.ids[char] for char in text], np.uint16)
        encode = self.encoding.encode_to_numpy
        pieces = [encode(piece, disallowed_special=()) for piece in split_safely(text)]
        return np.concatenate(pieces, dtype=np.uint16, casting="unsafe")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        if self.alphabet:
            return "".join(self.alphabet[i] for i in ids).encode()
        return self.encoding.decode_bytes([int(i) for i in ids])

    def decode(self, ids: Iterable[int]) -> str:
        return self.decode_bytes(ids).decode(errors="replace")


def from_tiktoken() -> bytes:
    return tiktoken.load.read_file_cached(VOCAB_URL, VOCAB_SHA256)


def from_hub() -> bytes:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(VOCAB_REPO, "vocab.json")).read_bytes()


def attempt(source: Callable[[], bytes]) -> bytes | Exception:
    """Run a download on a thread: behind a firewall that drops packets, it would never return."""
    outcome: list[bytes | Exception] = [TimeoutError()]

    def run() -> None:
        try:
            outcome.append(source())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(DOWNLOAD_SECONDS)
    return outcome[-1]


def gpt2_vocabulary(cache_dir: str | None = None) -> Path:
    """The cached vocab.json, fetched if need be. Its ids are also the ranks of the merges."""
    path = cache_root(cache_dir) / "gpt2" / "vocab.json"

    def genuine(content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == VOCAB_SHA256

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name("lock")):
        if path.exists() and genuine(path.read_bytes()):
            return path
        failures = ["the file there has another SHA-256"] if path.exists() else []
        for name, source in (("tiktoken's download", from_tiktoken), ("the hub", from_hub)):
            content = attempt(source)
            if isinstance(content, bytes) and genuine(content):
                write_atomic(path, content)
                return path
            reason = "wrong content" if isinstance(content, bytes) else type(content).__name__
            failures.append(f"{name}: {reason}")
    raise UserError(
        f"GPT-2's vocabulary could not be fetched ({'; '.join(failures)}). Copy the file "
        f"vocab.json from https://huggingface.co/{VOCAB_REPO} to {path}, or use --tokenizer=bytes."
    )
