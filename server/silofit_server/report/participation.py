"""Who trained in which round, and the loss after each."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

MOST_POINTS = 200


@dataclass
class Rounds:
    """The history, thinned to a fixed size however long the run was."""

    per_cell: int
    losses: list[tuple[int, float]] = field(default_factory=list)
    cells: dict[str, dict[int, int]] = field(default_factory=dict)  # site -> cell -> rounds taken part in
    left_out: dict[tuple[str, str], int] = field(default_factory=dict)  # site and cause -> rounds

    @classmethod
    def read(cls, history: Iterable[dict[str, Any]], rounds: int) -> "Rounds":
        made = cls(math.ceil(max(rounds, 1) / MOST_POINTS))
        for entry in history:
            cell, offset = divmod(entry["round"] - 1, made.per_cell)
            if entry["loss"] is not None and (offset == 0 or entry["round"] == rounds):
                made.losses.append((entry["round"], entry["loss"]))
            for site in entry["sites"]:
                taken = made.cells.setdefault(site, {})
                taken[cell] = taken.get(cell, 0) + 1
            for absence in entry.get("left_out", {}).items():
                made.left_out[absence] = made.left_out.get(absence, 0) + 1
        return made

    def strip(self, site: str) -> str:
        """An SVG path with a bar for each cell, as tall as the share of its rounds that the site was in."""
        return "".join(
            f"M{cell} 1h1v-{taken / self.per_cell:.2g}h-1z" for cell, taken in self.cells.get(site, {}).items()
        )
