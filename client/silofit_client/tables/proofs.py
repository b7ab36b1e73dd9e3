"""Whether the figures of a row prove that it sums up other rows."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from silofit_client.tables.table import Table
from silofit_common.arrays import Floats, Ints
from silofit_common.names import spell

Figure = Callable[[Floats], Any]
TOTAL = r"((grand|sub)[- ]?)?(totals?|sum|summe|zwischensumme|gesamt|ergebnis|totale|totaal|tổng( cộng)?|average|mean)"
# By a row's label, what each of its cells may be. A totals row may have a sum in one column and a mean in the next.
_FIGURES: dict[str, tuple[Figure, ...]] = {
    TOTAL: (np.sum, np.mean, len),
    "n|count": (len,),
    "median": (np.median,),
    "min(imum)?": (np.min,),
    "max(imum)?": (np.max,),
    "range": (np.ptp,),
    "iqr": (lambda values: np.ptp(np.quantile(values, [0.25, 0.75])),),
    r"s\.?d\.?|st(an)?d[a-z. ]*|s\.?e\.?": (
        np.std,
        lambda values: np.std(values, ddof=1),
        lambda values: np.std(values, ddof=1) / np.sqrt(len(values)),
    ),
}
FIGURE_LABEL = rf"^({'|'.join(_FIGURES)}):?$"


def is_total_label(label: str) -> bool:
    return bool(re.fullmatch(rf"{TOTAL}:?", label, re.IGNORECASE))


def figures_of(label: str) -> tuple[Figure, ...]:
    """Return the figures that a row of this label may hold. An unknown label, such as `North Total`, is a total's."""
    fitting = (each for words, each in _FIGURES.items() if re.fullmatch(rf"({words}):?", label, re.IGNORECASE))
    return next(fitting, _FIGURES[TOTAL])


def cells_proving(table: Table, row: int, others: Ints, figures: Sequence[Figure]) -> int:
    """Count the row's cells that hold such a figure of the `others`. It is 0 unless half of its numbers do."""
    filled = [
        column.numbers for column in table.columns.values() if not column.problem and abs(column.numbers[row]) > 0
    ]
    agreeing = 0
    for numbers in filled:
        values = numbers[others][np.isfinite(numbers[others])]
        if len(values) >= 2:
            # A constant is its own mean, median and extreme, so it proves nothing but a sum or a count.
            fitting = figures if values.min() < values.max() else [each for each in figures if each in (np.sum, len)]
            with np.errstate(over="ignore", invalid="ignore"):
                agreeing += any(is_shown_as(float(figure(values)), float(numbers[row])) for figure in fitting)
    return agreeing if 2 * agreeing >= len(filled) else 0


def is_shown_as(figure: float, cell: float) -> bool:
    """Return whether the cell is the figure, rounded to its decimals. A whole number must be right to three digits."""
    decimals = len(spell(cell).partition(".")[2])
    rounding = 0.5 * 10.0**-decimals if decimals else min(0.5, 1e-3 * abs(figure))
    return bool(abs(figure - cell) <= max(1.001 * rounding, 1e-5 * abs(figure)) < np.inf)
