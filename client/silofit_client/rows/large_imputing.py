"""Imputation in a table that is read in parts. Each part has chains of its own, whose values lie on the site's disk."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO

import numpy as np

from silofit_client.rows.imputing import Chains, States
from silofit_client.rows.selected import Rows
from silofit_common.arrays import Floats


class _StoredStates(States):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[int, tuple[Floats, int, tuple[int, ...]]] = {}

    def get(self, chain: int) -> tuple[Floats, Floats] | None:
        if chain not in self._places:
            return None
        draws, start, shape = self._places[chain]
        self._file.seek(start)
        return draws, np.fromfile(self._file, np.float64, int(np.prod(shape))).reshape(shape)

    def put(self, chain: int, draws: Floats, values: Floats) -> None:
        start = self._file.seek(self._places[chain][1]) if chain in self._places else self._file.seek(0, 2)
        values.tofile(self._file)
        self._places[chain] = draws, start, values.shape


@dataclass
class LargeChains(Chains):
    """By itself, it has the chains of the table's sample."""

    @cached_property
    def _stored(self) -> dict[int, States]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        return defaultdict(lambda: _StoredStates(file))

    def of_part(self, index: int, rows: Rows) -> Chains:
        return Chains(rows, self.models, self.site, f"{self.label} {index}", self._stored[index])

    def parts(self) -> Iterator[Chains]:
        return (self.of_part(index, rows) for index, rows in enumerate(self.rows.parts()))

    def completed_rows(self, draws: Floats, chain: int) -> Rows:
        large = self.rows.large
        assert large

        def part(index: int) -> Rows:
            return self.of_part(index, large.part(index)).completed_rows(draws, chain)

        return replace(super().completed_rows(draws, chain), large=replace(large, part=part))
