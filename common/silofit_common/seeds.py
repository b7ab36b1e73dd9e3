"""Random numbers that depend on the job's seed and on labels only, never on arrival order or node ids."""

import hashlib
import json

import numpy as np


def generator(seed: int, *labels: str | int) -> np.random.Generator:
    """A reproducible stream. It never feeds a key or a mask."""
    digest = hashlib.sha256(json.dumps([seed, *labels]).encode()).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(digest[:16])))
