"""The two tables of docs/options.md. `python -m silofit.cli.reference` prints them."""

import re

from silofit.cli.options import REPEATED, default_text, metavar
from silofit_common.spec.combinations import CLASHES
from silofit_common.spec.options import WRITTEN, flag

CODE = r"--(?:strategy|mode|family|errors|missing|secure|by|at) (?!with)\w+|--[\w-]+|\w*\([^)]*\)(?: ~ x)?"


def options_table() -> str:
    lines = ["| Option | Default | Meaning |", "|---|---|---|"]
    for name, field in WRITTEN.items():
        usage = f"{flag(name)} {metavar(field)}{'...' * (name in REPEATED)}".strip().replace("|", "\\|")
        lines.append(
            f"| `{usage}` | {'required' if field.is_required() else default_text(field)} | {field.description} |"
        )
    return "\n".join(lines)


def clashes_table() -> str:
    def cell(text: str) -> str:
        """Put the options and the pieces of formulas in backticks."""
        return re.sub(CODE, r"`\g<0>`", text).replace("|", "\\|")

    lines = ["| Any of these | Cannot go with any of these | Because |", "|---|---|---|"]
    for these, those, reason in CLASHES:
        cells = [*("; ".join(each.words for each in side) for side in (these, those)), reason]
        lines.append(f"| {' | '.join(map(cell, cells))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(options_table(), clashes_table(), sep="\n\n")
