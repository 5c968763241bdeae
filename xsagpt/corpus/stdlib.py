"""Two texts that every Python installation has: its own source, and the English in that source."""

import ast
import json
import re
import sys
import sysconfig
from pathlib import Path

from xsagpt.system.files import cache_root, digest, write_atomic

DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def stdlib_files(tables: bool = False) -> list[Path]:
    """Python's own source, less the parts that differ most between installations. The generated
    `tables` of encodings/ are near-copies of one another, so none of them can be held out."""
    root = Path(sysconfig.get_path("stdlib"))
    skip = re.compile(
        r"(site|dist)-packages|tests?$|idle|tkinter|turtle|lib2to3|config-|_sysconfig|sitecustom"
    )
    tops = [path for path in root.iterdir() if not skip.match(path.name)]
    tops = [top for top in tops if tables or top.name != "encodings"]
    files = [path for top in tops for path in (top.rglob("*.py") if top.is_dir() else [top])]
    return sorted(
        p
        for p in files
        if p.suffix == ".py" and not {"test", "tests"} & set(p.relative_to(root).parts)
    )


def english_in(source: str) -> list[str]:
    """The paragraphs of a file's docstrings, and then those of its comments."""
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, DOCUMENTED)]
    texts = [ast.get_docstring(node) or "" for node in nodes]
    for block in re.findall(r"(?:^ *#.*\n)+", source, re.MULTILINE):
        texts.append(re.sub(r"^ *#+", "", block, flags=re.MULTILINE))
    return [paragraph for text in texts for paragraph in re.split(r"\n\s*\n", text)]


def prose() -> list[str]:
    """A document for each module, and for each topic of the language reference. No paragraph comes
    twice, so none is both trained on and held out."""
    from pydoc_data.topics import topics

    sources = [english_in(p.read_text("utf-8", "replace")) for p in stdlib_files(tables=True)]
    documents, seen = [], set[str]()
    for paragraphs in [*sources, *(text.split("\n\n") for text in topics.values())]:
        unwrapped = dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs)
        new = [p for p in unwrapped if p not in seen and re.search(r"\w+ [a-z]+ [a-z]+", p)]
        seen.update(new)
        if new:
            documents.append("\n".join(new))
    return documents


def prose_file() -> Path:
    """Made once for each Python. Its rows are shuffled, since the last ones are held out."""
    path = cache_root() / "stdlib-prose" / f"{digest([sys.version, sys.base_prefix])[:12]}.jsonl"
    if not path.exists():
        rows = [json.dumps({"text": text}) + "\n" for text in sorted(prose(), key=digest)]
        write_atomic(path, "".join(rows).encode())
    return path
