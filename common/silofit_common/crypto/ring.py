"""The fixed-point ring in which masked sums are added.

A number takes 512 bits, 256 of them after the point, so a float64 of any size in use is held exactly. A vector is one
long integer with a slot for each number, which makes masking a single addition. The total decodes to the correctly
rounded sum: the same bits that `math.fsum` gives without masks.
"""

import math

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.crypto.keys import stream

SLOT_BYTES = 64
FRACTION_BITS = 256
LARGEST = 2.0**238
_BIAS = 1 << 495  # keeps a slot positive, and leaves 16 bits for the sum over sites


def byte_length(size: int) -> int:
    """One slot more than the vector needs. It holds zero, so masks that fail to cancel are caught."""
    return (size + 1) * SLOT_BYTES


def encode(vector: Floats) -> int:
    if not (np.abs(vector) < LARGEST).all():
        raise OverflowError("a value is outside the ring's range")
    slots = (int(math.ldexp(value, FRACTION_BITS)) + _BIAS for value in [*vector.tolist(), 0.0])
    return int.from_bytes(b"".join(slot.to_bytes(SLOT_BYTES) for slot in slots))


def mask(key: bytes, size: int) -> int:
    return int.from_bytes(stream(key, byte_length(size)))


def to_bytes(element: int, size: int) -> bytes:
    return (element & ((1 << 8 * byte_length(size)) - 1)).to_bytes(byte_length(size))


def decode(total: int, size: int, sites: int) -> Floats:
    """The sum of `sites` encoded vectors. Raises ValueError if a mask is left in it."""
    data, bias = to_bytes(total, size), sites * _BIAS
    slots = [int.from_bytes(data[start : start + SLOT_BYTES]) - bias for start in range(0, len(data), SLOT_BYTES)]
    if slots.pop() != 0 or any(abs(slot) > bias for slot in slots):
        raise ValueError("the masks do not cancel")
    return np.array([slot / (1 << FRACTION_BITS) for slot in slots], dtype=np.float64)
