"""May two losses be compared? Only if the text of the code behind them says so.

A run records two things, comments and docstrings aside. `shared` is train.py, all that it imports,
and the part of model.py that every network uses: two runs must agree in it. `own` is the code of
the run's idea alone: it must be today's.
"""

import ast
import copy
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from xsagpt import pinned
from xsagpt.files import digest
from xsagpt.model import ATTENTION
from xsagpt.modes import parts_of
from xsagpt.source import code, syntax
from xsagpt.task import TASKS

Statements = dict[str, list[ast.AST]]
FOR_ALL = "statements that may affect any network"
ANY_ENTRY = "statements that may set any entry of ATTENTION"
NOT_TRAINING = ("xsagpt", "xsagpt.model", "model", "xsagpt.cli")  # model.py is taken apart below


def entries(node: ast.AST) -> dict[object, ast.AST] | None:
    """Name -> class, if this statement plainly puts them into ATTENTION."""
    table = None
    match node:
        case ast.Assign([ast.Subscript(ast.Name("ATTENTION"), ast.Constant(name))], value):
            return {name: value}
        case ast.AugAssign(ast.Name("ATTENTION"), _, value):
            table = value
        case ast.Assign([ast.Name("ATTENTION")], value) | ast.AnnAssign(
            ast.Name("ATTENTION"), _, value
        ):
            table = value
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("ATTENTION"), "update"), [value], [])):
            table = value
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("ATTENTION"), "update"), [], keywords)):
            return {k.arg: k.value for k in keywords} if all(k.arg for k in keywords) else None
    if isinstance(table, ast.Dict) and all(isinstance(key, ast.Constant) for key in table.keys):
        return {vars(key)["value"]: cls for key, cls in zip(table.keys, table.values, strict=True)}
    return None


def mentions(node: ast.AST) -> Iterator[str]:
    for child in ast.walk(node):
        match child:
            case ast.Name(name) | ast.alias(name):
                yield name
            case ast.Attribute(ast.Name("model"), name):
                yield name
            case ast.Subscript(ast.Name("ATTENTION"), ast.Constant(name)):
                yield f"ATTENTION[{name!r}]"


def without_settings(node: ast.ClassDef) -> ast.ClassDef:
    """Their values are compared as settings, and `check` can only refuse."""
    node = copy.copy(node)
    node.body = [line for line in node.body if not isinstance(line, ast.AnnAssign)]
    node.body = [line for line in node.body if getattr(line, "name", "") != "check"]
    return node


@cache
def statements(source: bytes) -> Statements:
    """Each name in model.py -> the top-level statements that make it."""
    found: Statements = defaultdict(list)
    for node in ast.parse(source).body:
        if (table := entries(node)) is not None:
            for name, cls in table.items():
                found[f"ATTENTION[{name!r}]"].append(cls)
            continue
        match node:
            case ast.ClassDef("Architecture"):
                found["Architecture"].append(without_settings(node))
            case ast.ClassDef(name) | ast.FunctionDef(name):
                found[name].append(node)
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                for alias in aliases:
                    alone = copy.copy(node)
                    alone.names = [alias]
                    name = (alias.asname or alias.name).partition(".")[0]
                    found[FOR_ALL if name == "*" else name].append(alone)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                found[name].append(node)
            case ast.Assign([ast.Attribute(ast.Name(name))]) if any(
                isinstance(earlier, ast.ClassDef) for earlier in found.get(name, ())
            ):
                found[name].append(node)
            case _ if not syntax.is_docstring(node):
                found[ANY_ENTRY if sets_entries(node) else FOR_ALL].append(node)
    return dict(found)


def sets_entries(node: ast.AST) -> bool:
    """As a loop that registers several variants does, and no patch to a class."""
    stores = [n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store)]
    return "ATTENTION" in mentions(node) and not any(isinstance(n, ast.Attribute) for n in stores)


def reached(roots: Iterable[str], known: Statements, apart: Iterable[str] = ()) -> Statements:
    found, waiting, apart = {}, list(roots), set(apart)
    while waiting:
        if (name := waiting.pop()) in known and name not in found and name not in apart:
            found[name] = known[name]
            waiting += [other for node in known[name] for other in mentions(node)]
    return found


@cache
def common_part(source: bytes) -> Statements:
    return reached(["GPT", "GPTConfig", "ATTENTION['sa']", FOR_ALL], statements(source))


def imported_by(nodes: Iterable[ast.AST]) -> list[str]:
    return [name for node in nodes for name in syntax.imports_in(node, "xsagpt")]


@cache
def common_summary(source: bytes) -> tuple[str, list[str]]:
    """The meaning of model.py's common part, and what that imports."""
    common = common_part(source)
    meanings = {name: syntax.meaning(nodes) for name, nodes in common.items()}
    return digest(meanings), imported_by(node for nodes in common.values() for node in nodes)


def shared_code() -> dict[str, str]:
    """Module -> a digest of what it says."""
    sources = code.network_sources()
    in_model, imported = common_summary(sources.pop("model.py"))
    found = {f"xsagpt.{name[:-3]}": syntax.summary(s, "xsagpt")[0] for name, s in sources.items()}
    roots = ["xsagpt.train", *imported, *(module for module, _ in TASKS.values())]
    found |= syntax.with_imports(roots, apart=[*NOT_TRAINING, *found])
    found["xsagpt.model"] = in_model
    return {name: text[:12] for name, text in sorted(found.items())}


def own_code(attn_mode: str) -> str:
    """A digest of the ideas' files, of what they use in model.py, and of what those import."""
    source, classes = code.network_sources()["model.py"], code.classes_of(attn_mode)
    ideas = code.idea_modules(attn_mode).values()
    trees = [ast.parse(module.__source__) for module in ideas]
    roots = [f"ATTENTION[{part!r}]" for part in parts_of(attn_mode, ATTENTION)]
    roots += [
        cls.__qualname__.partition(".")[0] for cls in classes if cls.__module__ == "xsagpt.model"
    ]
    roots += [name for tree in trees for name in mentions(tree)]
    if len(classes) > len(code.classes_of("sa")) or attn_mode != "sa":
        roots.append(ANY_ENTRY)
    own = reached(roots, statements(source), apart=common_part(source))

    elsewhere = {cls.__module__ for cls in classes} - {module.__name__ for module in ideas}
    modules = [name for name in elsewhere if getattr(sys.modules.get(name), "__spec__", None)]
    modules += imported_by([*trees, *(node for nodes in own.values() for node in nodes)])
    network = [f"xsagpt.{name}" for name in pinned.network_paths()]
    files = syntax.with_imports(modules, apart=[*NOT_TRAINING, *network])
    in_model = {name: syntax.meaning(nodes) for name, nodes in own.items()}
    return digest([sorted(set(map(syntax.meaning, trees))), in_model, files])[:12]


def older_release(record: dict[str, Any]) -> int | None:
    """1 or 2 for a run of those releases, which did not record their training code."""
    stored = record.get("code")
    return 1 if not stored else None if "shared" in stored else 2


def shared_by(record: dict[str, Any]) -> object:
    """Equal for two runs whose losses may be compared."""
    if release := older_release(record):
        return release
    earlier = [[then["until"], then["shared"]] for then in record["code"].get("earlier", ())]
    return [record["code"]["shared"], earlier]


def shared_difference(a: object, b: object) -> str:
    """Why runs with these two values of `shared_by` may not be compared; empty if they may."""
    if a == b:
        return ""
    if not (isinstance(a, list) and isinstance(b, list)):
        return "the training code is that of another release"
    edited = sorted(name for name in a[0] | b[0] if a[0].get(name) != b[0].get(name))
    if not edited:
        return "the training code was edited in mid-run"
    name = edited[0].removeprefix("xsagpt.").replace(".", "/")
    return f"{name}.py{f' and {len(edited) - 1} more' * (len(edited) > 1)} has been edited"


def shared_edit(record: dict[str, Any]) -> str:
    """How the run's shared code differs from today's; empty if it does not."""
    return shared_difference(shared_by(record), [shared_code(), []])
