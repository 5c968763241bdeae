"""From config files and flags to typed settings. Defaults < config files < flags."""

import ast
import difflib
import inspect
import json
import math
import re
import sys
import textwrap
import types
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import xsagpt
from xsagpt.configurator import Settings
from xsagpt.model import ATTENTION, Architecture
from xsagpt.net.modes import FILE
from xsagpt.net.part import Declaration, options_of
from xsagpt.system.console import SettingError

PRESETS = xsagpt.TOP / "config"


S = TypeVar("S")


Layer = tuple[str, dict[str, Any]]  # (where they come from, assignments)


# Two ways to say one thing: the later file or flag replaces the other.
ALTERNATIVES = [{"tokens_per_step", "gradient_accumulation_steps"}, {"eval_tokens", "eval_iters"}]


# The settings that --help shows.
COMMONEST = (
    *("n_layer", "n_head", "n_embd", "block_size", "attn_mode", "idea", "dataset", "tokenizer"),
    *("batch_size", "tokens_per_step", "max_iters", "learning_rate", "seed"),
    *("out_dir", "init_from", "device", "compile", "dry_run"),
)


BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class NoSetting(str):
    """A key that can only be an idea's option. `build` settles that, once the ideas are known."""

    origin = ""  # its file, for an error


def nearest(word: str, options: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), options, n=1, cutoff=0.3)
    return f" Did you mean {close[0]}?" if close else ""


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value`, from a flag or a file, as the declared type `kind`."""
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
        if value is None or (value in ("None", "none") and value not in get_args(kind)):
            return None
    text = str(value).strip()
    if get_origin(kind) is dict:
        for parse in (lambda _: value, ast.literal_eval, json.loads):
            with suppress(ValueError, SyntaxError, TypeError):
                if isinstance(parsed := parse(text), dict):
                    return parsed
        raise SettingError(f'{name}={text} is not a dictionary, such as {{"seed": [1, 2, 3]}}')
    if get_origin(kind) is tuple:
        if isinstance(value, str) and text.startswith(("(", "[")):  # quoted items may hold spaces
            with suppress(ValueError, SyntaxError):
                value = ast.literal_eval(text)
        items = (
            value
            if isinstance(value, list | tuple | range | set)
            else re.findall(r"[^\s,()[\]'\"]+", text)
        )
        return tuple(convert(name, item, get_args(kind)[0]) for item in items)
    if get_origin(kind) is Literal:
        options = {str(option): option for option in get_args(kind)}
        if text in options:
            return options[text]
        # Swapped letters are the commonest slip, and the one that difflib ranks worst.
        hint = nearest(text, [o for o in options if sorted(o) == sorted(text)] or options)
        raise SettingError(f"{name}={text} is not one of {', '.join(options)}.{hint}")
    if kind is str and isinstance(value, str | int | float | Path):
        return str(value)
    if kind is bool and text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    hint = ""
    if kind in (int, float):
        try:
            number = int(text) if kind is int and text.isdigit() else float(text)
        except ValueError:
            number = math.nan
        if isinstance(number, int):
            return number
        if math.isfinite(number):
            if kind is float or number == int(number):
                return kind(number)
            hint = f" The nearest are {math.floor(number)} and {math.ceil(number)}."
    wanted = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text"}
    if kind not in wanted:
        raise SettingError(f"{name} is declared as {kind}, which no flag can give")
    raise SettingError(f"{name}={value} is not {wanted[kind]}.{hint}")


def find_config(name: str, beside: Path = Path()) -> Path:
    """A file by its path, or a preset by its name."""
    preset = PRESETS / f"{name.removeprefix('config/').removesuffix('.py')}.py"
    for path in (beside / Path(name).expanduser(), preset):
        if path.is_file():
            return path
    hint = nearest(Path(name).stem, [path.stem for path in PRESETS.glob("*.py")])
    if "=" in name:
        hint = f" Did you mean --{name}?"
    raise SettingError(f"{name} is neither a config file nor a preset.{hint}")


def read_config(path: Path, parents: tuple[Path, ...] = ()) -> list[Layer]:
    """The assignments of a config file, after those of the files that it `extends`."""
    if path.resolve() in parents:
        raise SettingError(f"{path} extends itself")
    source, names = path.read_bytes(), dict[str, Any]()
    if b"\0" in source:  # as in UTF-16, which Python does not read
        raise SettingError(f"{path} is not plain text: save it as UTF-8")
    try:
        exec(compile(source, str(path), "exec"), names)
    except Exception as error:
        raise SettingError(f"{path}: {type(error).__name__}: {error}") from None
    extends = names.pop("extends", ())
    bases = convert("extends", [extends] if isinstance(extends, str) else extends, tuple[str, ...])
    layers = [
        layer
        for base in bases
        for layer in read_config(find_config(base, path.parent), (*parents, path.resolve()))
    ]
    own = {
        k: v for k, v in names.items() if k[0] != "_" and not (callable(v) or inspect.ismodule(v))
    }
    return [*layers, (f"{path}: ", own)]


def split_arguments(argv: Sequence[str], kinds: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Positional words, and flags given as --key=value, --key value or a bare --switch."""
    ATTENTION.forget_edited()  # a new command begins
    words, flags, rest = [], {}, list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            words.append(word)
            continue
        key, equals, value = word[2:].partition("=")
        key = key.replace("-", "_")
        if not equals and key in kinds:
            if kinds[key] is bool and not (rest and rest[0].lower() in BOOLEANS):
                value = "true"
            elif rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            else:
                raise SettingError(f"{word} needs a value")
        elif not equals and "options" in kinds:  # an idea's, whose type is not known yet
            has_value = rest and not rest[0].startswith("--") and not rest[0].endswith(".py")
            value = rest.pop(0) if has_value else "true"
        flags[key] = value
    return words, flags


def show_help(cls: type, argv: Sequence[str], usage: str | None) -> None:
    """--help fits a screen: it has a command's own settings, or else the commonest of train.py's,
    and any that `usage` shows. --help=all has every one, and the options of ideas."""
    everything = "--help=all" in argv
    if not (everything or {"-h", "--help"} & set(argv)):
        return
    trains = issubclass(cls, Settings)
    left_out = set(vars(Settings())) if trains and not everything else set()
    if cls is Settings:
        left_out -= set(COMMONEST)
    settings = describe(cls)
    print((usage or "").rstrip(), *["\nSettings, with their defaults:"] * bool(settings), sep="\n")
    for name, default, comment in settings:
        if name not in left_out or f"--{name}=" in (usage or ""):
            show_flag(name, default, comment)
    if trains or hasattr(cls, "against"):
        if everything:
            show_options([word.rpartition("=")[2] for word in argv if ".py" in word])
        else:
            print(f"--help=all adds {'the rest of the settings, and ' * trains}ideas' options.")
    sys.exit(0)


def show_flag(name: str, default: Any, comment: str) -> None:
    line = f"  {f'--{name}={default}':<24} {comment}"
    print(textwrap.fill(line, 100, subsequent_indent=" " * 27, break_on_hyphens=False))


def show_options(words: list[str]) -> None:
    """Of the ideas in ideas/, and of any whose file is among `words`."""
    print("Options of ideas:")
    files = [part for word in words for part in word.split("+") if FILE.fullmatch(part)]
    for idea in [*ATTENTION.short_names(), *files]:
        with suppress(ValueError):  # a config file, or a fault that a run would report
            for name, option in declared_options(idea).items():
                source = getattr(sys.modules[option.owner.__module__], "__source__", None)
                text = (
                    source.decode(errors="replace") if source else inspect.getsource(option.owner)
                )
                show_flag(name, option.default, f"{idea}: {comments_in(text).get(name, '')}")


def declared_options(*joined: str | None) -> dict[str, Declaration]:
    """Of the ideas that these values of attn_mode or idea name."""
    try:
        names = [name for each in joined if each for name in ATTENTION.split(each)]
        parts = [part for name in names for part in ATTENTION.classes_in(name)]
        return {name: option for part in parts for name, option in options_of(part).items()}
    except ValueError as error:
        raise SettingError(str(error)) from None


def gather_options(given: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Move the keys that are not among `names` into `options`, typed. Defaults are left out."""
    raw = given.get("options", {}) | {k: v for k, v in given.items() if k not in names}
    if not raw:
        return given
    mode, options = given.get("attn_mode", "sa"), {}
    # bench.py takes several modes.
    declared = declared_options(mode, given.get("idea"), *given.get("modes", ()))
    for key, value in raw.items():
        origin = getattr(key, "origin", "")
        if key not in declared:
            hint = nearest(key, [*names, *declared])
            for idea in ATTENTION.short_names():
                with suppress(SettingError):  # a fault in another idea is beside the point
                    if key in declared_options(idea):
                        hint = f" It is an option of {idea}, which is not in use."
            raise SettingError(f"{origin}{key} is not a setting.{hint}")
        try:
            value = convert(key, value, declared[key].kind)
        except SettingError as error:
            raise SettingError(f"{origin}{error}") from None
        if value != declared[key].default:
            options["".join(key)] = list(value) if isinstance(value, tuple) else value  # as in JSON
    return {k: v for k, v in given.items() if k in names} | {
        "options": dict(sorted(options.items()))
    }


def merge(layers: list[Layer], kinds: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for origin, layer in layers:
        for names in ALTERNATIVES:
            if names & layer.keys():
                given = {key: value for key, value in given.items() if key not in names}
        if "batch_size" in layer:  # a preset's larger one must not overrule what was asked for
            given.pop("larger_batch_size", None)
        for key, value in layer.items():
            if key not in kinds and "options" in kinds:
                unknown = NoSetting(key)
                unknown.origin = getattr(key, "origin", "") or origin
                given[unknown] = value
                continue
            if key not in kinds:
                raise SettingError(f"{origin}{key} is not a setting.{nearest(key, kinds)}")
            try:
                given[key] = convert(key, value, kinds[key])
            except SettingError as error:
                raise SettingError(f"{origin}{error}") from None
    return given


def read_layers(cls: type, argv: Sequence[str], usage: str | None) -> list[Layer]:
    """The config files in order, and last the flags."""
    show_help(cls, argv, usage)
    files, flags = split_arguments(argv, get_type_hints(cls))
    return [*(layer for name in files for layer in read_config(find_config(name))), ("", flags)]


def read_arguments(cls: type, argv: Sequence[str], usage: str | None) -> dict[str, Any]:
    """The settings of `cls` that config files and flags give, converted."""
    return merge(read_layers(cls, argv, usage), get_type_hints(cls))


def read_model_arguments(
    cls: type[S], argv: Sequence[str], usage: str | None
) -> tuple[list[str], S]:
    """For the commands that take one or more models, then flags."""
    show_help(cls, argv, usage)
    kinds = get_type_hints(cls)
    models, flags = split_arguments(argv, kinds)
    settings = build(cls, merge([("", flags)], kinds))
    if not (models := models or getattr(settings, "models", list)()):
        raise SettingError("name a model first, such as a run's folder. See --help.")
    return models, settings


def build(cls: type[S], given: dict[str, Any]) -> S:
    """Checked. No option of a command is negative; a setting that a user has added may be."""
    try:
        if "options" in (names := get_type_hints(cls)):
            given = gather_options(given, names)
        settings = cls(**given)
        for name, value in given.items():
            if isinstance(value, int | float) and value < 0 and not issubclass(cls, Architecture):
                raise ValueError(f"{name}={value} must not be negative")
        getattr(settings, "check", bool)()
    except ValueError as error:
        raise SettingError(str(error)) from None
    return settings


def comments_in(source: str) -> dict[str, str]:
    return dict(re.findall(r"^\s+(\w+): .*?  # (.*?)\r?$", source, re.MULTILINE))


def describe(cls: type) -> list[tuple[str, Any, str]]:
    """(name, default, comment) of each setting, read from its declaration."""
    source = "".join(inspect.getsource(base) for base in reversed(cls.__mro__[:-1]))
    comments = comments_in(source)
    return [(name, default, comments.get(name, "")) for name, default in vars(cls()).items()]
