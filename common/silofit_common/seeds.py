"""Random numbers that depend on the job's seed and on labels only, never on arrival order or node ids."""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence


class _Digest(ISeedSequence):
    """A digest is already well mixed, so it skips SeedSequence, which would cost a small site a tenth of its round."""

    def __init__(self, digest: bytes) -> None:
        self._digest = digest

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self._digest, dtype, n_words)


def generator(seed: int, *labels: str | int) -> np.random.Generator:
    """Return a reproducible stream. It never feeds a key or a mask."""
    digest: Any = _Digest(hashlib.sha256(json.dumps([seed, *labels]).encode()).digest())
    return np.random.Generator(np.random.PCG64(digest))
