"""The table of options that cannot be combined. `python -m silofit.cli.reference` prints it."""

import re

from silofit_common.spec.combinations import CLASHES

CODE = r"--(?:strategy|mode|family|errors|missing|secure|by|at) (?!with)\w+|--[\w-]+|\w*\([^)]*\)(?: ~ x)?"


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
    print(clashes_table())
