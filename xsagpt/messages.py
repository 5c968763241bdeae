"""How problems reach the user: an error that ends the command, or a notice that does not."""

import os
import sys

from tqdm import tqdm


class UserError(Exception):
    """Something the user can put right. Commands print the message without a traceback."""

    status = 1  # of the process


class Diverged(UserError):
    """The loss, a gradient or a weight is not finite. Starting again would not help."""

    status = 3


def notice(message: str, every_rank: bool = False) -> None:
    if every_rank or os.environ.get("RANK", "0") == "0":
        tqdm.write(f"notice: {message}", file=sys.stderr)
