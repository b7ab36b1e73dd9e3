"""The vectors of several ledger entries, side by side, for the leverage rule."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from silofit_client.gate.ledger import LedgerEntry
from silofit_client.gate.leverage import Slab, Standout, root_of, who_stands_out
from silofit_client.gate.parts import Part, TableParts
from silofit_client.gate.vectors import GAP, Vector, vectors_by_column
from silofit_client.rows.cover import Name
from silofit_common.arrays import Floats

SLAB_CELLS = 2**18


@dataclass
class Slot:
    """One vector as the server knows it. Equal vectors of several analyses share a `place` in the site's matrix."""

    place: int
    rows_name: str
    variables: tuple[str, ...]
    is_gap: bool  # it marks the cells that are filled in
    entries: list[LedgerEntry]
    is_own: bool  # the server sees its sums for this site alone, so no other site's rows can hide anybody in it


class SideBySide:
    """The vectors that one column is summed with. With no column, those of every column, which is a stricter test."""

    def __init__(self, parts: TableParts, entries: Sequence[LedgerEntry], column: str | None = None) -> None:
        self._parts = parts
        self._entries = entries
        self._uses = [entry.use for entry in entries if entry.use]
        self._column = column
        self._is_whole = parts.is_whole(self._uses)
        self._digests: dict[str, str] = {}
        self._places: dict[Name, int] = {}
        self.slots: dict[Name, Slot] = {}
        for part in parts.of(self._uses):
            for entry, vector in self._vectors(part):
                place = self._places.setdefault(self._content(vector), len(self._places))
                # Sums over another roster are other sums, though this site's rows in them are the same.
                name = ("own" if entry.is_own else " ".join(entry.roster), vector.rows_name, *vector.term)
                slot = self.slots.setdefault(
                    name, Slot(place, vector.rows_name, vector.variables, vector.term[:1] == (GAP,), [], entry.is_own)
                )
                slot.entries.append(entry)

    def _vectors(self, part: Part) -> Iterator[tuple[LedgerEntry, Vector]]:
        for entry in self._entries:
            if entry.use:
                by_column = vectors_by_column(entry.use, part.used[entry.use.key], entry.cover)
                lists = {id(each): each for column, each in by_column.items() if self._column in (None, column)}
                yield from ((entry, vector) for vectors in lists.values() for vector in vectors)

    def _content(self, vector: Vector) -> Name:
        if not self._is_whole:
            return vector.rows_name, *vector.term
        if vector.rows_name not in self._digests:
            self._digests[vector.rows_name] = hashlib.sha256(np.packbits(vector.mask).data).hexdigest()
        return self._digests[vector.rows_name], *vector.term

    @property
    def width(self) -> int:
        return len(self._places)

    def _slabs(self) -> Iterator[Slab]:
        size = max(SLAB_CELLS // self.width, 4 * self.width)
        for part in self._parts.of(self._uses):
            vectors = {self._places[self._content(vector)]: vector for _, vector in self._vectors(part)}
            people = next((each.people for each in part.used.values() if each.people is not None), None)
            for start in range(0, len(part.table), size):
                rows = slice(start, start + size)
                places = part.table.places[rows]
                yield Slab(
                    _side_by_side(vectors, rows, len(places), self.width),
                    places,
                    None if people is None else people[rows],
                )

    @cached_property
    def standouts(self) -> list[Standout]:
        return who_stands_out(self._slabs, self.width)

    @cached_property
    def root(self) -> Floats:
        """Its Gram matrix is that of all the site's rows."""
        return root_of(self._slabs, self.width) if self.width else np.zeros((0, 0))


def _side_by_side(vectors: dict[int, Vector], rows: slice, count: int, width: int) -> Floats:
    values = np.zeros((width, count))
    for place, vector in vectors.items():
        line = values[place]
        line[:] = vector.factors[0][rows] if vector.factors else 1.0
        for factor in vector.factors[1:]:
            line *= factor[rows]
        if not (mask := vector.mask[rows]).all():
            line *= mask
    if np.isnan(values.sum()):
        values[np.isnan(values)] = 0.0
    return values.T
