"""A symmetric matrix in a model file: rows of numbers, or for a wide model its upper triangle as base64 of float64."""

import base64
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from silofit_common.maths.triangles import symmetric

MOST_PLAIN_ROWS = 256


def _pack(matrix: list[list[float]]) -> Any:
    if len(matrix) <= MOST_PLAIN_ROWS:
        return matrix
    return base64.b64encode(np.array(matrix, "<f8")[np.triu_indices(len(matrix))].tobytes()).decode()


def _unpack(stored: Any) -> list[list[float]]:
    try:
        if not isinstance(stored, str):
            matrix = np.array(stored, np.float64).reshape(len(stored), len(stored))
        else:
            matrix = symmetric(np.frombuffer(base64.b64decode(stored, validate=True), "<f8"))
    except TypeError:
        raise ValueError("is no matrix") from None
    if not np.isfinite(matrix).all():
        raise ValueError("holds a value that is not finite")
    return matrix.tolist()


Symmetric = Annotated[list[list[float]], PlainValidator(_unpack), PlainSerializer(_pack, when_used="json")]
