"""The definitions that a variant uses, digested as the tables of released.py have them."""

import ast
from collections.abc import Iterable

from xsagpt.files import digest

SETTINGS = {"Architecture", "GPTConfig"}  # their values are recorded and compared as settings


def outline(node: ast.AST) -> list[object]:
    """The syntax without comments, docstrings or layout; the same in every version of Python."""
    words = [getattr(node, key, None) for key in ("id", "attr", "name", "arg")]
    if isinstance(node, ast.Constant):
        words = [repr(node.value)]
    children = [
        outline(child)
        for child in ast.iter_child_nodes(node)
        if not (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant))
    ]
    return [type(node).__name__, words, children]


def names_in(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def statements(sources: Iterable[bytes]) -> dict[str, list[ast.AST]]:
    """Name -> the top-level statements that make it. An entry of ATTENTION is `ATTENTION[key]`."""
    found: dict[str, list[ast.AST]] = {}
    for node in (node for source in sources for node in ast.parse(source).body):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            found.setdefault(node.name, []).append(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            name = ast.unparse(target)
            if name == "ATTENTION" and isinstance(node.value, ast.Dict):
                for key, value in zip(node.value.keys, node.value.values, strict=True):
                    found[f"ATTENTION[{ast.unparse(key) if key else ''}]"] = [value]
            elif name.startswith("ATTENTION["):
                found[name] = [node.value]
            else:
                for own in names_in(target):
                    found.setdefault(own, []).append(node)
    return found


def used_by(attn_mode: str, sources: Iterable[bytes]) -> dict[str, str]:
    """Name -> digest of each definition that GPT or the variant's classes lead to."""
    known, used = statements(sources), {}
    waiting = ["GPT", *(f"ATTENTION[{part!r}]" for part in attn_mode.split("+"))]
    while waiting:
        name = waiting.pop()
        if name in known and name not in used and name not in SETTINGS:
            used[name] = digest([outline(node) for node in known[name]])[:12]
            for node in known[name]:
                waiting += names_in(node)
                waiting += [ast.unparse(n) for n in ast.walk(node) if isinstance(n, ast.Subscript)]
    return used
