"""Reading Python's source without running it: what it says, and which modules it imports."""

import ast
import importlib.util
from collections.abc import Iterator
from functools import cache

from xsagpt.system.files import digest

SPEAKING = ("print", "notice", "say")  # functions whose arguments are only shown


def is_message(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return name in SPEAKING
    return isinstance(node, ast.Raise)


def is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def outline(node: object, in_message: bool = False) -> object:
    """The syntax without comments, docstrings, layout or the words of messages. Whatever is empty
    is left out, since versions of Python differ in that."""
    match node:
        case ast.JoinedStr() | ast.Constant(str()) if in_message:
            return "words"
        case ast.Constant(value):
            return repr(value)
        case ast.JoinedStr(parts):  # 3.12.1 and 3.12.3 end the format of f"{x:{width}}" with ""
            return ["f", [outline(part) for part in parts if getattr(part, "value", None) != ""]]
        case ast.AST():
            in_message = in_message or is_message(node)
            fields = {name: outline(value, in_message) for name, value in ast.iter_fields(node)}
            return [type(node).__name__, {k: v for k, v in fields.items() if v not in (None, [])}]
        case list():
            return [outline(item, in_message) for item in node if not is_docstring(item)]
    return node


@cache
def meaning(source: bytes) -> str:
    """A digest of a file's outline."""
    try:
        return digest(outline(ast.parse(source)))[:12]
    except (SyntaxError, ValueError):  # in a file that the run never imports
        return digest(source.hex())[:12]


def imports_in(tree: ast.AST, package: str) -> Iterator[str]:
    """Every name that may be a module: `from a import b` gives a and a.b. With no `package`,
    relative imports are left out."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
