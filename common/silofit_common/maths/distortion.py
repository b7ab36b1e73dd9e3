"""Random rotations, and the distortion that lets a Gram matrix serve as a bound without showing its rows."""

import numpy as np

from silofit_common.arrays import Floats


def random_rotation(size: int, random: np.random.Generator) -> Floats:
    rotation, triangle = np.linalg.qr(random.normal(size=(size, size)))
    return np.asarray(rotation * np.sign(np.diag(triangle)))


def distortion(size: int, random: np.random.Generator) -> Floats:
    """Return a matrix B such that B'B is randomly rotated and has eigenvalues from ½ to 1.

    So the rows B·X have a Gram matrix between half that of X and all of it.
    """
    return np.asarray(np.sqrt(random.uniform(0.5, 1.0, size))[:, None] * random_rotation(size, random))


def inverse_root(gram: Floats, floor: float) -> Floats:
    """Return what whitens this matrix. No eigenvalue counts as less than `floor`."""
    values, vectors = np.linalg.eigh(gram)
    return np.asarray(vectors / np.sqrt(np.maximum(values, floor)))
