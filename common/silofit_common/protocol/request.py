"""The contract of a request: the sums that answer it, and the fields that stay in the clear."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Floats
from silofit_common.protocol.packet import Array, Packet
from silofit_common.protocol.plan import SentPlan

Shapes = dict[str, tuple[int, ...]]
Sums = dict[str, Floats]


class Request(Packet):
    route: ClassVar[str]  # Flower's message type
    sends: ClassVar[str]  # what leaves the site, in words for its audit log and the report
    clear: ClassVar[type[Packet] | None] = None  # the fields that the server reads site by site

    def shapes(self) -> Shapes:
        """The fields that the server only adds up, and that secure aggregation masks."""
        return {}

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def flatten(self, sums: Mapping[str, Any]) -> Floats:
        vector = np.concatenate([sums[name] for name in self.shapes()], axis=None, dtype=np.float64)
        return vector.reshape(self.size)

    def split(self, vector: Floats) -> Sums:
        sums, start = {}, 0
        for name, shape in self.shapes().items():
            sums[name] = vector[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return sums


class PlanRequest(Request):
    plan: SentPlan


class ModelRequest(PlanRequest):
    """A question about given weights."""

    weights: Array

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights.shape != (self.plan.width,):
            raise ValueError("the weights do not fit the design")
        return self


FaultKind = Literal["refused", "input", "diverged", "stale", "changed", "error", "lost", "late"]


class Fault(Packet):
    """Why a site gave no answer. The text names rules and columns, never a row or a value."""

    kind: FaultKind
    text: str = Field(max_length=2000)


class FaultError(Exception):
    """Raised at a site to answer with a fault. `local` is the fuller story, which stays there."""

    def __init__(self, kind: FaultKind, text: str, local: str | None = None) -> None:
        super().__init__(text)
        self.fault = Fault(kind=kind, text=text[:2000])
        self.local = local


def upper(matrix: Floats) -> Floats:
    """The triangle that is sent for a symmetric matrix."""
    return matrix[np.triu_indices(len(matrix))]


def upper_size(width: int) -> int:
    return width * (width + 1) // 2


def symmetric(triangle: Floats) -> Floats:
    width = (math.isqrt(8 * len(triangle) + 1) - 1) // 2
    matrix = np.zeros((width, width))
    matrix[np.triu_indices(width)] = triangle
    return matrix + np.triu(matrix, 1).T
