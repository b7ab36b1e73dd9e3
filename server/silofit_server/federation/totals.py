"""Adding up answers that are not masked."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.statistics.request import Request, Sums
from silofit_server.federation.courier import Courier, Faults


@dataclass(frozen=True)
class Total:
    """All that a strategy learns from an exchange."""

    sums: Sums
    clear: dict[str, Any]  # the request's clear fields, from each site that is in the total
    left_out: dict[str, str] = field(default_factory=dict)  # site -> why
    diverged: Sequence[str] = ()  # those of them whose result was not finite
    each: Iterable[Sums] = ()  # the sites' own sums, if they were not masked. It can be read once
    is_rough: bool = False  # its Hessians may have small random errors

    def __getitem__(self, name: str) -> Floats:
        return self.sums[name]

    @property
    def sites(self) -> list[str]:
        return list(self.clear)


Ask = Callable[[Request], Total]


def add(vectors: Sequence[Floats]) -> Floats:
    """Return the correctly rounded sum. It does not depend on the order, and has the same bits as a masked sum."""
    return vectors[0] if len(vectors) == 1 else np.array([math.fsum(each) for each in np.transpose(vectors).tolist()])


def sum_in_clear(courier: Courier, request: Request, group: Sequence[str]) -> tuple[Total | None, Faults]:
    replies, faults = courier.exchange(dict.fromkeys(group, request))
    vectors = [reply.vector for reply in replies.values() if reply.vector is not None]
    sums = request.split(add(vectors)) if vectors else {}
    return Total(sums, {site: reply.clear for site, reply in replies.items()}, each=map(request.split, vectors)), faults
