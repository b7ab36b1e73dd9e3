"""The vectors of several ledger entries, side by side, as the stream that the leverage rule reads."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from silofit_client.gate.ledger import LedgerEntry
from silofit_client.rules.inputs import Name, People
from silofit_client.rules.leverage import Leverages, Mixture, Standout, mixture_of, whitener
from silofit_client.uses.parts import Part, TableParts
from silofit_client.uses.use import Vector
from silofit_common.arrays import Floats
from silofit_common.names import key, listing

BLOCK_CELLS = 2**18


def named(entries: Iterable[LedgerEntry]) -> str:
    """Return words for some analyses. An earlier one has the day on which it passed."""

    def one(entry: LedgerEntry) -> str:
        name = f"'{entry.analysis}'" if entry.analysis else "a job" if entry.is_new else "an answer"
        return name if entry.is_new else f"{name} of {entry.time[:10]}"

    return listing(dict.fromkeys(map(one, entries)), 3)


@dataclass
class Slot:
    """One vector as the server knows it. Equal vectors of several analyses share a `place` in the site's matrix."""

    place: int
    rows_name: str
    variables: tuple[str, ...]
    marks_gaps: bool
    is_own: bool  # the server sees its sums for this site alone, so no other site's rows can hide anybody in it
    entries: list[LedgerEntry]


class SideBySide:
    """The vectors that one column is summed with. With no column, those of every column, which is a stricter test."""

    def __init__(self, parts: TableParts, entries: Sequence[LedgerEntry], column: str | None = None) -> None:
        self._parts = parts
        self._entries = entries
        self._uses = [entry.known_use for entry in entries]
        # Only these say who is who, or an earlier study's clusters of surgeons would be people ever after.
        self._asked = [entry.known_use for entry in entries if entry.is_new]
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
                slot = Slot(place, vector.rows_name, vector.variables, vector.marks_gaps, entry.is_own, [])
                self.slots.setdefault(name, slot).entries.append(entry)
        content = tuple(self._places), tuple(dict.fromkeys(use.selection.cluster for use in self._asked))
        self.leverages = parts.leverages.setdefault(content, Leverages(self._stream, len(self._places)))

    def _vectors(self, part: Part) -> Iterator[tuple[LedgerEntry, Vector]]:
        for entry, use in zip(self._entries, self._uses, strict=True):
            for columns, vectors in part.used[use.key].vectors_of(use, entry.agreement):
                if self._column is None or self._column in map(key, columns):
                    yield from ((entry, vector) for vector in vectors)

    def _content(self, vector: Vector) -> Name:
        if not self._is_whole:
            return vector.rows_name, *vector.term
        if vector.rows_name not in self._digests:
            self._digests[vector.rows_name] = hashlib.sha256(np.packbits(vector.mask).data).hexdigest()
        return self._digests[vector.rows_name], *vector.term

    def _stream(self) -> Iterator[People]:
        width = len(self._places)
        size = max(BLOCK_CELLS // width, 4 * width)
        for part in self._parts.of(self._uses):
            vectors = {self._places[self._content(vector)]: vector for _, vector in self._vectors(part)}
            masks = {each.rows_name: each.mask for each in vectors.values()}
            is_summed = np.logical_or.reduce([np.zeros(len(part.table), bool), *masks.values()])
            people = (part.used[use.key].rows.person for use in self._asked)
            person = next((each for each in people if each is not None), None)
            for start in range(0, len(part.table), size):
                rows = slice(start, start + size)
                places = part.table.places[rows]
                values = _side_by_side(vectors, rows, len(places), width)
                yield People(None if person is None else person[rows], is_summed[rows], values, places)

    def shares_of(self, person: Standout) -> Floats:
        """Return how much each vector counts in the mixture that sets this person apart at this site alone."""
        root = self.leverages.root
        return mixture_of(person.rows, whitener(root), np.linalg.norm(root, axis=0))

    def _involved(self, shares: Floats) -> list[Slot]:
        return [slot for slot in self.slots.values() if not shares[slot.place] < 0.2 * np.nanmax(shares)]

    def entries_in(self, shares: Floats) -> list[LedgerEntry]:
        return [entry for slot in self._involved(shares) for entry in slot.entries]

    def mixture(self, shares: Floats) -> Mixture:
        involved = self._involved(shares)
        return Mixture(
            variables=list(dict.fromkeys(name for slot in involved for name in slot.variables)),
            rows_differ=len({self._parts.fingerprints(each.known_use).membership for each in self.entries_in(shares)})
            > 1,
            is_filled_in=all(slot.marks_gaps for slot in involved),
        )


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
