"""Our weights as the arrays of a Flower strategy, in whatever layout that strategy began with."""

import math

import numpy as np
from flwr.app import Array, ArrayRecord

from silofit_common.arrays import Floats


def _order(arrays: ArrayRecord) -> list[str]:
    """Return the arrays' names, the intercept first. Of two arrays, a later one of a single number is taken for it."""
    names = list(arrays)
    sizes = [math.prod(array.shape) for array in arrays.values()]
    return names[::-1] if len(sizes) == 2 and sizes[0] > sizes[1] == 1 else names


def weights_in(arrays: ArrayRecord, shape: tuple[int, ...]) -> Floats:
    """Return the arrays as one of this shape. Raises ValueError, with a message for the user, if they do not fit."""
    weights = np.concatenate([np.zeros(0), *(arrays[name].numpy().ravel() for name in _order(arrays))])
    if len(weights) != (width := math.prod(shape)):
        raise ValueError(
            f"the strategy's arrays hold {len(weights)} numbers, and this linear model has {width}, the intercept "
            "included. Start from `sites.arrays`"
        )
    if any(not array.shape for array in arrays.values()):
        raise ValueError(
            "Flower's strategies cannot average an array of no dimensions. Give the intercept the shape (1,)"
        )
    return weights.reshape(shape)


def laid_out_as(arrays: ArrayRecord, weights: Floats) -> ArrayRecord:
    pieces = {}
    start = 0
    for name in _order(arrays):
        size = math.prod(shape := arrays[name].shape)
        pieces[name] = Array(weights.ravel()[start : start + size].reshape(shape))
        start = start + size
    return ArrayRecord({name: pieces[name] for name in arrays})
