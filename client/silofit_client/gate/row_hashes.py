"""Keyed hashes that know a row again, whatever the order of the rows and columns, the file's kind and its spellings."""

import hmac
from collections.abc import Collection, Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Words
from silofit_common.crypto.keys import derive
from silofit_common.names import key, level_key

MOST_VIEWS_KEPT = 8
MOST_WORDS = 2000  # a text column with more, such as an id, is slow to hash and is passed over


class RowHasher:
    """A row is first folded into one word by a random linear map of its cells, and that word is enciphered.

    A hash of each row's bytes would take longer than the fit.
    """

    def __init__(self, secret: bytes, table: Table) -> None:
        self._secret = secret
        self._views = dict[frozenset[str], Words]()
        self._count = len(table)
        usable = (
            c
            for c in table.columns.values()
            if not c.problem and (c.words is None or not c.is_word.any() or c.distinct() <= MOST_WORDS)
        )
        self.columns = {self.tag(column.name): column for column in usable}

    def tag(self, column: str) -> str:
        return hmac.digest(self._secret, key(column).encode(), "sha256")[:8].hex()

    def has(self, view: str) -> bool:
        return self.columns.keys() >= set(view.split())

    def views_of(self, columns: Iterable[str], rows: Flags) -> list[str]:
        """A view is the tags of some columns.

        These are of all the columns, and of the first that tells most rows apart.
        """
        tags = [tag for tag in map(self.tag, columns) if tag in self.columns]
        views = [" ".join(sorted(tags))] if tags else []
        first_rows = np.flatnonzero(rows)[:1000]
        for tag in tags:
            if 2 * len(np.unique(self.columns[tag].numbers[first_rows])) > len(first_rows) > 10:
                return [*views, tag]
        return views

    def hashes(self, tags: Collection[str]) -> Words:
        """For every row of the table, from the columns with these tags."""
        if (view := frozenset(tags)) not in self._views:
            if len(self._views) >= MOST_VIEWS_KEPT:
                del self._views[next(reversed(self._views))]
            blocks = np.zeros((self._count, 2), "<u8")
            total, term = np.zeros((2, len(blocks)), np.uint64)
            for tag in view:
                total += np.multiply(self._cells(self.columns[tag]), np.uint64(int(tag, 16) | 1), out=term)
            blocks[:, 0] = total
            cipher = Cipher(algorithms.AES(derive(self._secret, "rows")), modes.ECB()).encryptor()
            self._views[view] = np.frombuffer(cipher.update(blocks.tobytes()), "<u8")[::2]
        return self._views[view]

    def _cells(self, column: Column) -> np.ndarray:
        """Single precision, which is all that some programs export. Adding zero makes −0 the same as 0."""
        cells = np.add(column.numbers, 0, dtype=np.float32).view(np.uint32)
        cells[column.is_missing] = 1
        if column.words is not None and column.is_word.any():
            levels = np.array(
                [int(self.tag(level_key(label))[:8], 16) for label in column.categories.labels], np.uint32
            )
            cells[column.is_word] = levels[column.categories.codes[column.is_word]]
        return cells
