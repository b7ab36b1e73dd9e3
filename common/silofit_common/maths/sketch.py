"""A small summary of a set of hashed rows, from which the difference between two sets can be counted."""

import numpy as np

from silofit_common.arrays import Ints, Words

BUCKETS = 256


def sketch_of(hashes: Words, buckets: Ints | None = None) -> Ints:
    """Return a count and a checksum for each bucket. The sketches of two parts add up to that of the whole."""
    if buckets is None:
        buckets = (hashes % np.uint64(BUCKETS)).astype(np.int64)
    checksums = np.bincount(buckets, (hashes >> np.uint64(40)).astype(np.float64), BUCKETS)
    return np.array([np.bincount(buckets, minlength=BUCKETS), checksums], np.int64)


def packed(sketch: Ints) -> bytes:
    return sketch.astype("<u4").tobytes()


def rows_apart(first: bytes, second: bytes, by_bucket: bool = False) -> int:
    """At least this many rows are in only one of two packed sketches. `by_bucket` counts a bucket only once."""
    one, other = (np.frombuffer(each, "<u4").reshape(2, -1).astype(np.int64) for each in (first, second))
    differs = (one != other).any(axis=0)
    return int(differs.sum() if by_bucket else np.maximum(differs, np.abs(one[0] - other[0])).sum())


def people_apart(first: bytes, second: bytes) -> int:
    """Count the buckets whose numbers of rows differ, in two packed sketches by person of any columns."""
    return int(np.count_nonzero(np.frombuffer(first, "<u4")[:BUCKETS] != np.frombuffer(second, "<u4")[:BUCKETS]))
