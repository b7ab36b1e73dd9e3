"""From selected rows to the design matrix of a plan."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from silofit_client.rows import Rows
from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.names import level_key
from silofit_common.protocol.plan import Plan, Term

BLOCK_CELLS = 2**18


@dataclass(frozen=True)
class Design:
    z: Floats
    y: Floats

    def __len__(self) -> int:
        return len(self.y)

    def residuals(self, weights: Floats) -> Floats:
        return self.z @ weights - self.y

    def blocks(self, keep: Flags | None = None) -> Iterator["Design"]:
        """The rows in pieces, so that no step copies the whole matrix."""
        for piece in _pieces(len(self), self.z.shape[1]):
            chosen = slice(None) if keep is None else keep[piece]
            yield Design(self.z[piece][chosen], self.y[piece][chosen])


def _pieces(rows: int, width: int) -> Iterator[slice]:
    size = max(BLOCK_CELLS // max(width, 1), 512)
    return (slice(start, start + size) for start in range(0, rows, size))


class TermReader:
    """Reads terms in the data's own units, with NaN where the cell is missing."""

    def __init__(self, columns: Mapping[str, Column], terms: Sequence[Term]) -> None:
        self._columns, self._terms = columns, terms
        places = {
            name: {level_key(label): code for code, label in enumerate(columns[name].categories.labels)}
            for name in {term.column for term in terms if term.level is not None}
        }
        self._codes = [None if t.level is None else places[t.column].get(level_key(t.level), -2) for t in terms]

    def read(self, rows: Ints) -> Iterator[Floats]:
        whole = len(rows) and bool((np.diff(rows) == 1).all())
        chosen = slice(rows[0], rows[-1] + 1) if whole else rows
        for term, code in zip(self._terms, self._codes, strict=True):
            column = self._columns[term.column]
            if code is None:
                yield column.numbers[chosen]
            else:
                codes = column.categories.codes[chosen]
                yield np.where(codes == -1, np.nan, codes == code)

    def filled(self, rows: Ints, fill: Floats) -> Iterator[Floats]:
        for values, mean in zip(self.read(rows), fill, strict=True):
            gaps = np.isnan(values)
            yield np.where(gaps, mean, values) if gaps.any() else values


def unknown_levels(column: Column, known: Sequence[str]) -> Flags:
    """The rows whose level is not among the known ones."""
    keys = {level_key(level) for level in known}
    categories = column.categories
    return np.array([*(level_key(label) not in keys for label in categories.labels), False])[categories.codes]


def with_known_levels(rows: Rows, levels: Mapping[str, Sequence[str]], chosen: Ints) -> Ints:
    for name, known in levels.items():
        chosen = chosen[~unknown_levels(rows.columns[name], known)[chosen]]
    return chosen


def build_design(rows: Rows, plan: Plan, site: str, chosen: Ints) -> Design:
    reader, first = TermReader(rows.columns, plan.terms), plan.intercepts
    z = np.empty((len(chosen), plan.width))
    for piece in _pieces(len(chosen), first + len(plan.terms)):
        block = np.zeros((first + len(plan.terms), len(chosen[piece])))
        if first:
            block[plan.sites.index(site) if plan.sites else 0] = 1.0
        for index, values in enumerate(reader.filled(chosen[piece], plan.fill)):
            np.subtract(values, plan.centre[index], out=block[first + index])
        block[first:] /= plan.scale[:, None]
        z[piece] = block.T if plan.rotation is None else block.T @ plan.rotation
    return Design(z, rows.target(chosen) - plan.offset)
