"""Matrices over a design's coefficients and a likelihood's extra parameters, which come last."""

import numpy as np

from silofit_common.arrays import Floats


def with_identity(matrix: Floats, extra: int) -> Floats:
    """A map of the coefficients, extended so that it leaves the extra parameters as they are."""
    rows, columns = matrix.shape
    return np.block([[matrix, np.zeros((rows, extra))], [np.zeros((extra, columns)), np.eye(extra)]])


def profile_matrix(information: Floats, width: int) -> Floats:
    """P such that P·score is the coefficients' score once the extra parameters are estimated too.

    Their information is then P·information·P'.
    """
    explained = information[:width, width:] @ np.linalg.pinv(information[width:, width:], 1e-8, hermitian=True)
    return np.hstack([np.eye(width), -explained])
