"""How a command ends: its exit status, and one line for what the user can put right."""

import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from xsagpt.system.console import SettingError, UserError


def run(
    command: Callable[[Sequence[str]], int | None], argv: Sequence[str] | None = None
) -> NoReturn:
    """Run a script's main. What the user can put right is one line, not a traceback."""
    try:
        sys.exit(command(sys.argv[1:] if argv is None else argv))
    except (UserError, SettingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "status", 1))
    except ValueError as error:  # the network's files cannot import UserError: exports carry them
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        file, in_an_idea = Path(frame.f_code.co_filename), "__source__" in frame.f_globals
        if not in_an_idea and frame.f_globals.get("__package__") not in ("xsagpt", "xsagpt.net"):
            raise
        print(f"error: {error} ({file.name}, line {line})", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
