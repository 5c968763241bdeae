"""Rewrite the table that ends docs/settings.md from the settings' declarations.

python scripts/settings_table.py
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT)  # this clone, not an installed copy

from xsagpt.configurator import Settings  # noqa: E402
from xsagpt.settings.arguments import describe  # noqa: E402

HEADING = "## All settings\n"


def main() -> None:
    page, role = ROOT / "docs/settings.md", Settings.roles()
    lines = ["| name | default | role | meaning |", "|---|---|---|---|"]
    for name, default, comment in describe(Settings):
        cells = [f"`{name}`", str(default), role[name], comment.replace("|", r"\|")]
        lines.append(f"| {' | '.join(cells)} |")
    prose = page.read_text("utf-8").partition(HEADING)[0]
    page.write_text(f"{prose}{HEADING}\n" + "\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
