"""The code at a git commit, beside the working tree's. git is only ever asked to read."""

import difflib
import io
import subprocess
import tarfile
from pathlib import Path
from types import ModuleType

import xsagpt
from xsagpt.net.modes import copy_name
from xsagpt.source import code, syntax, tree
from xsagpt.source.tree import Files
from xsagpt.system.console import UserError

# The beginnings of paths. What gives both arms their tokens, scores and checks must be the same.
FIXED = ("corpus/", "tokens/", "tasks/", "training/scoring.py", "checks/")
DRIVING = ("study/", "verdict/")  # both arms are driven by today's


def git(*arguments: str) -> bytes | None:
    done = subprocess.run(["git", "-C", str(xsagpt.TOP), *arguments], capture_output=True)
    return None if done.returncode else done.stdout


def find(name: str) -> tuple[str, str]:
    """The commit's hash; or nothing, and why."""
    if xsagpt.TOP == xsagpt.PACKAGE:
        return "", "an edit can be judged only in a git clone, and this xsagpt is an installed copy"
    try:
        if not git("ls-files", "model.py"):
            return "", f"{xsagpt.TOP} is not in a git repository that tracks it"
    except FileNotFoundError:
        return "", "git is not installed"
    found = git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    return (found.decode().strip(), "") if found else ("", "git knows no such commit")


def unpack(commit: str, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(git("archive", commit) or b"")) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.read())


def as_in(clone: Path, name: str) -> Path:
    """A user's file as the commit has it. One that the commit lacks is the same for both arms."""
    path, top = Path(name).expanduser().resolve(), xsagpt.TOP.resolve()
    old = clone / path.relative_to(top) if path.is_relative_to(top) else path
    return old if old.is_file() else path


def with_ideas(clone: Path, ideas: dict[str, ModuleType]) -> Files:
    """The code in `clone`, with its versions of these ideas' files."""
    files = {name: text for name, text in tree.read(clone).items() if not name.startswith(DRIVING)}
    files |= {name: text for name, text in code.RUNNING.items() if name.startswith(DRIVING)}
    for typed, module in ideas.items():
        files[f"{copy_name(typed)}.py"] = as_in(clone, str(module.__file__)).read_bytes()
    return files


def edited(old: Files, new: Files) -> list[str]:
    """Comments, layout and the words of messages aside."""

    def meaning(files: Files, name: str) -> str | bytes | None:
        return (
            syntax.meaning(files[name])
            if name.endswith(".py") and name in files
            else files.get(name)
        )

    names = sorted(name for name in old | new if old.get(name) != new.get(name))
    return [n for n in names if not n.endswith(".md") and meaning(old, n) != meaning(new, n)]


def unused_additions(old: Files, new: Files, changed: list[str]) -> set[str]:
    """New files that no changed file names, such as another idea saved in the clone."""

    def is_named(name: str) -> bool:
        others = (new.get(other, b"") for other in changed if other != name)
        return any(Path(name).stem.encode() in text for text in others)

    return {name for name in changed if name not in old and not is_named(name)}


def refuse_unfit(old: Files, new: Files, name: str) -> None:
    if not all(any(file.startswith(part) for file in old) for part in FIXED):
        raise UserError(f"{name} is too old to be trained from here. Give a later commit.")
    if fixed := [file for file in edited(old, new) if file.startswith(FIXED)]:
        raise UserError(
            f"{fixed[0]}{f' and {len(fixed) - 1} more' * (len(fixed) > 1)} differs from {name}'s. "
            "Both arms must get the same data, scoring and checks: undo that edit, or commit it "
            "and give --against=HEAD."
        )


def diff(old: Files, new: Files, names: list[str]) -> str:
    lines = list[str]()
    for name in names:
        before, after = (f.get(name, b"").decode(errors="replace").splitlines() for f in (old, new))
        lines += difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm="")
    return "\n".join(lines)
