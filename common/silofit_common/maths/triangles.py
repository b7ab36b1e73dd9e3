"""Symmetric matrices as their upper triangles."""

import math

import numpy as np

from silofit_common.arrays import Floats


def upper(matrix: Floats) -> Floats:
    """Return the triangle that is sent for a symmetric matrix."""
    return matrix[np.triu_indices(len(matrix))]


def upper_size(width: int) -> int:
    return width * (width + 1) // 2


def symmetric(triangle: Floats) -> Floats:
    width = (math.isqrt(8 * len(triangle) + 1) - 1) // 2
    matrix = np.zeros((width, width))
    matrix[np.triu_indices(width)] = triangle
    return matrix + np.triu(matrix, 1).T
