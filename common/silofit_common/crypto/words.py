"""Matrices over the integers modulo 2⁶⁴, for masked cross products and scores. Each column of a table is one row."""

import numpy as np

from silofit_common.arrays import Words
from silofit_common.crypto.keys import stream


def from_bytes(data: bytes, rows: int, columns: int) -> Words:
    """Return the bytes as a matrix. Raises ValueError if the length is wrong."""
    return np.frombuffer(data, "<u8").reshape(rows, columns)


def random_words(key: bytes, rows: int, columns: int) -> Words:
    return from_bytes(stream(key, 8 * rows * columns), rows, columns)


def product(left: Words, right: Words) -> Words:
    """Return left · right', worked out in pieces that stay in the cache. BLAS has no integer routine."""
    total = np.zeros((len(left), len(right)), np.uint64)
    for start in range(0, left.shape[1], 2048):
        total += np.einsum("ik,jk->ij", left[:, start : start + 2048], right[:, start : start + 2048])
    return total


def chunk_bounds(rows: int, chunks: int, chunk: int) -> tuple[int, int]:
    return rows * chunk // chunks, rows * (chunk + 1) // chunks
