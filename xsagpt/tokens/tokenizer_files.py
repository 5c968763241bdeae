"""Other people's tokenizers: finding a tokenizer.json, naming it by its content, and keeping it.

The name is json:<ids>:<the id that begins a document>:<a digest of the file>. So a network can be
built from the name alone, and the same file has one name wherever it came from. For someone else's
model the name goes on with that model's special tokens, as in :stop-501-503:bos-500:eos-501, so
that they reach every run and export that comes of it.
"""

import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from xsagpt.system.console import UserError
from xsagpt.system.files import digest, write_atomic

FILE = "tokenizer.json"
MISSING = "missing"  # in place of a digest, for a model that came without the file
END_OF_TEXT = "<|endoftext|>"
# For a tokenizer.json with no model to say so: the special tokens that end a document, the
# likeliest first, and those that end a turn of a chat.
DOCUMENT_ENDS = (r".*end.?of.?(text|sentence).*", r"</s>|\W+(eos|eod|eot|sep)\W+")
TURN_ENDS = (r"<\|(im_end|eot_id|end)\|>",)
CONTENTS: dict[str, str] = {}  # by digest: the files that this process has read
GIVEN_AN_END: set[str] = set()  # the digests of those to which `learn` added END_OF_TEXT


class NotDownloaded(UserError):
    """The hub does not have it, or cannot be reached."""


class NoSuchFile(NotDownloaded):
    """The model is on the hub, but without this file."""


class Roles(NamedTuple):
    """A model's special tokens, as its own files give them."""

    stops: tuple[int, ...]  # eos_token_id, in generation_config.json or config.json
    bos: int | None  # these three are in tokenizer_config.json
    eos: int | None
    pad: int | None

    def __str__(self) -> str:
        named = [f":{key}-{i}" for key, i in self._asdict().items() if isinstance(i, int)]
        return "".join([":stop", *(f"-{i}" for i in self.stops), *named])


class Name(NamedTuple):
    size: int  # a pretrained model may have more ids than its tokenizer uses, or a few less
    eot: int
    digest: str
    roles: Roles | None = None

    def __str__(self) -> str:
        return f"json:{self.size}:{self.eot}:{self.digest}{self.roles or ''}"


def parse(name: str) -> Name | None:
    roles = r":stop((?:-\d+)*)(?::bos-(\d+))?(?::eos-(\d+))?(?::pad-(\d+))?"
    if not (match := re.fullmatch(rf"json:(\d+):(\d+):(\w+)(?:{roles})?", name)):
        return None
    size, eot, content, stops, *named = match.groups()
    ids = tuple(map(int, re.findall(r"\d+", stops or "")))
    own = None if stops is None else Roles(ids, *(int(i) if i else None for i in named))
    return Name(int(size), int(eot), content, own)


def without_roles(name: str) -> str:
    """The part of a name that decides a text's ids. A base model and its chat model share it."""
    own = parse(name)
    return str(own._replace(roles=None)) if own else name


def also_stopping_between_documents(name: str) -> str:
    """Training here teaches a model to end a document with the token that begins the next."""
    own = parse(name)
    if not (own and own.roles) or own.eot in own.roles.stops:
        return name
    return str(own._replace(roles=own.roles._replace(stops=(*own.roles.stops, own.eot))))


def load(content: str) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(content)
    tokenizer.encode_special_tokens = True  # which makes their spelling ordinary text
    return tokenizer


def special_ids(tokenizer: Any, patterns: tuple[str, ...]) -> list[int]:
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    return [
        i
        for pattern in patterns
        for i, token in added
        if token.special and re.fullmatch(pattern, token.content, re.IGNORECASE)
    ]


def own_start(tokenizer: Any) -> list[int]:
    """The token that it puts before a text by itself, as Llama's does with <s>."""
    encoded = tokenizer.encode("a")
    return encoded.ids[:1] if encoded.special_tokens_mask[:1] == [1] else []


def learn(raw: bytes, source: str) -> Name:
    """Remember a file's content. A tokenizer that has no token to part documents is given one."""
    try:
        # Training needs all of a text, and the same ids each time.
        stored = json.loads(raw) | {"truncation": None, "padding": None}
        if stored["model"].get("dropout"):
            stored["model"]["dropout"] = None
        tokenizer = load(json.dumps(stored))
        starts = own_start(tokenizer) or special_ids(tokenizer, DOCUMENT_ENDS)
    except Exception as error:  # the library raises bare Exceptions
        reason = f"{type(error).__name__}: {error}"[:150]
        raise UserError(f"{source} is no {FILE} of the tokenizers library ({reason})") from None
    if needs_an_end := not starts:
        tokenizer.add_special_tokens([END_OF_TEXT])
        starts = [tokenizer.token_to_id(END_OF_TEXT)]
        stored["added_tokens"] = json.loads(tokenizer.to_str())["added_tokens"]
    name = Name(max(tokenizer.get_vocab().values()) + 1, starts[0], digest(stored)[:16])
    CONTENTS[name.digest] = json.dumps(stored)
    if needs_an_end:
        GIVEN_AN_END.add(name.digest)
    return name


@cache
def learn_once(path: Path, *_stamp: int) -> Name:
    return learn(path.read_bytes(), str(path))


def read(path: Path) -> Name:
    stat = path.stat()
    return learn_once(path.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def is_hub_name(name: str) -> bool:
    """owner/name, unless it is more likely a mistyped path."""
    shaped = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.endswith((".json", ".pt"))
    return bool(shaped) and not Path(name.split("/")[0]).exists()


def download(repo: str, file: str, revision: str | None = None) -> Path:
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(repo, file, revision=revision))
    except Exception as error:  # the hub's client raises many kinds
        absent = isinstance(error, hub.errors.RemoteEntryNotFoundError)
        if isinstance(error, hub.errors.LocalEntryNotFoundError):  # offline, it remembers a 404
            absent = hub.try_to_load_from_cache(repo, file, revision=revision) is not None
        response = getattr(error.__cause__, "response", None)
        absent |= getattr(response, "status_code", 0) == 404  # all that a mirror may say
        reason = " ".join(str(error).split())[:200]
        raise (NoSuchFile if absent else NotDownloaded)(
            f"{repo} does not exist on this machine, and its {file} could not be downloaded from "
            f"the hub: {reason}"
        ) from None


@cache  # every use of the setting comes here
def from_hub(repo: str) -> Name:
    return read(download(repo, FILE))


def find(setting: str) -> Name | None:
    """For a file, a folder that holds one, or a model on the hub. None if it is none of those."""
    path = Path(setting).expanduser()
    if path.is_dir() and not (path / FILE).is_file():
        raise UserError(f"tokenizer={setting} is a folder with no {FILE}")
    if path.exists():
        return read(path / FILE if path.is_dir() else path)
    return from_hub(setting) if is_hub_name(setting) else None


def content(name: Name) -> str:
    if name.digest not in CONTENTS:
        raise UserError(
            f"the {FILE} that belongs with this model ({name}) is missing or has been changed. "
            "Put it in the model's folder."
        )
    return CONTENTS[name.digest]


def same(a: str, b: str) -> bool:
    """Whether two names stand for one tokenizer, however each file was laid out."""
    first, second = parse(a), parse(b)
    if not (first and second and {first.digest, second.digest} <= CONTENTS.keys()):
        return a == b
    return first.digest == second.digest or (
        load(content(first)).to_str() == load(content(second)).to_str()
    )


def keep(name: str, folder: Path) -> None:
    if not (own := parse(name)):
        return
    with suppress(OSError, UserError):
        if read(folder / FILE).digest == own.digest:
            return
    write_atomic(folder / FILE, content(own).encode())


def recall(name: str, *folders: Path) -> None:
    """Read the copy that `keep` left. If there is none, `content` says so once it is needed."""
    own = parse(name)
    for folder in folders:
        if own and own.digest not in CONTENTS:
            with suppress(OSError, UserError):
                read(folder / FILE)
