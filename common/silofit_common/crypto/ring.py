"""The fixed-point rings in which masked sums are added.

In the wide one a number takes 512 bits, 256 of them after the point, so a float64 of any size in use is held exactly.
The narrow one is for large matrices whose size is known. A vector is one long integer with a slot for each number,
which makes masking a single addition. The total decodes to the correctly rounded sum: the same bits that `math.fsum`
gives without masks.
"""

import math
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.crypto.keys import stream
from silofit_common.statistics.request import Request


@dataclass(frozen=True)
class Ring:
    slot_bytes: int
    fraction_bits: int

    @property
    def _bias(self) -> int:
        """It keeps a slot positive, and leaves 16 bits for the sum over sites."""
        return 1 << 8 * self.slot_bytes - 17

    @property
    def largest(self) -> float:
        return math.ldexp(self._bias, -self.fraction_bits - 1)

    def held(self, vector: Floats) -> Floats:
        """Return what the ring keeps of the vector. Sums that are not masked get the same, to have the same bits."""
        return np.ldexp(np.trunc(np.ldexp(vector, self.fraction_bits)), -self.fraction_bits)

    def byte_length(self, size: int) -> int:
        """Return the bytes of a vector and one more slot. That holds zero, so masks that fail to cancel are caught."""
        return (size + 1) * self.slot_bytes

    def encode(self, vector: Floats) -> int:
        if not (np.abs(vector) < self.largest).all():
            raise OverflowError("a value is outside the ring's range")
        scaled = np.ldexp(np.append(vector, 0.0), self.fraction_bits)
        sizes = np.trunc(np.abs(scaled))
        limbs = np.zeros((len(scaled), self.slot_bytes // 4), ">u4")
        for place in reversed(range(limbs.shape[1])):  # scaling by a power of two is exact, and so is this difference
            rest = np.floor(sizes * 2.0**-32)
            limbs[:, place] = sizes - rest * 2.0**32
            sizes = rest
        biases = int.from_bytes(self._bias.to_bytes(self.slot_bytes) * len(scaled))
        total = biases + int.from_bytes(limbs.tobytes())
        limbs[scaled >= 0] = 0
        return total - 2 * int.from_bytes(limbs.tobytes())

    def mask(self, key: bytes, size: int) -> int:
        return int.from_bytes(stream(key, self.byte_length(size)))

    def to_bytes(self, element: int, size: int) -> bytes:
        return (element & ((1 << 8 * self.byte_length(size)) - 1)).to_bytes(self.byte_length(size))

    def decode(self, total: int, size: int, sites: int) -> Floats:
        """Return the sum of `sites` encoded vectors. Raises ValueError if a mask is left in it."""
        data = self.to_bytes(total, size)
        bias = sites * self._bias
        width = self.slot_bytes
        slots = np.array(
            [float(int.from_bytes(data[start : start + width]) - bias) for start in range(0, len(data), width)]
        )
        if slots[-1] != 0 or (np.abs(slots) > float(bias)).any():
            raise ValueError("the masks do not cancel")
        return np.asarray(np.ldexp(slots[:-1], -self.fraction_bits))


WIDE = Ring(64, 256)
NARROW = Ring(24, 88)


def ring_of(request: Request) -> Ring:
    return NARROW if request.is_narrow else WIDE
