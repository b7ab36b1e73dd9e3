"""Some rows of a design, ready for arithmetic. It exists only at a site."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from silofit_common.arrays import Flags, Floats, Ints


@dataclass(frozen=True)
class Times:
    """When each row was at risk of an event: after `start`, and up to `stop`."""

    start: Floats | None  # None is from the beginning
    stop: Floats
    strata: Ints  # rows are compared only within one
    competes: Flags | None = None  # it ended in a cause that rules the event out

    def take(self, rows: slice | Flags | Ints) -> "Times":
        return Times(*(None if each is None else each[rows] for each in vars(self).values()))  # type: ignore[arg-type]

    @property
    def lengths(self) -> Floats:
        return self.stop if self.start is None else self.stop - self.start


@dataclass(frozen=True)
class Block:
    z: Floats  # with many levels, a matrix of codes that has the same products, and a `gram` of its own
    y: Floats
    row_weights: Floats | None = None  # their pooled mean is 1
    offset: Floats | None = None
    times: Times | None = None  # of a time to event, whose y is 1 for an event
    person: Ints | None = None  # whose each row is, where somebody may have several
    blur: Floats | None = None  # the secret weights of a blurred answer. `row_weights` includes them
    cluster: Ints | None = None  # where the rows of a cluster are correlated

    def __len__(self) -> int:
        return len(self.y)

    def eta(self, coefficients: Floats) -> Floats:
        """Return the linear predictor. Coefficients with a row for each class give one with a row for each."""
        if coefficients.ndim == 2:
            return np.array([self.z @ each for each in coefficients])
        return self.z @ coefficients if self.offset is None else self.z @ coefficients + self.offset

    def residuals(self, coefficients: Floats) -> Floats:
        return self.eta(coefficients) - self.y

    def weigh(self, values: Floats) -> Floats:
        return values if self.row_weights is None else values * self.row_weights

    def totals_with(self, values: Floats) -> Floats:
        """Return the weighted total of each column times these values, or times each row of them."""
        weighed = self.weigh(values)
        return weighed @ self.z if weighed.ndim == 1 else np.array([each @ self.z for each in weighed])

    def blurred(self, values: Floats) -> Floats:
        """Return what each row adds to a sum that the analysis's own weights have no part in."""
        return values if self.blur is None else values * self.blur

    @property
    def counts(self) -> Floats:
        """What each row adds to a count."""
        return self.blurred(np.ones(len(self)))

    @property
    def own_weights(self) -> Floats:
        """The analysis's weights, without the blur."""
        return self.weigh(np.ones(len(self))) / self.counts

    def as_plain(self) -> "Block":
        """Rows with no weight or offset that have the same least-squares fit."""
        y = self.y if self.offset is None else self.y - self.offset
        if self.row_weights is None:
            return Block(self.z, y)
        root = np.sqrt(self.row_weights)
        return Block(self.z * root[:, None], y * root)

    @staticmethod
    def stacked(blocks: Sequence["Block"]) -> "Block":
        def joined(name: str, holders: Sequence[Any] = blocks) -> Any:
            values = [getattr(each, name) for each in holders]
            return None if values[0] is None else np.concatenate(values)

        own_times = [each.times for each in blocks]
        times = own_times[0] and Times(*(joined(name, own_times) for name in ("start", "stop", "strata", "competes")))
        z, y, row_weights, offset = map(joined, ("z", "y", "row_weights", "offset"))
        return Block(z, y, row_weights, offset, times, *map(joined, ("person", "blur", "cluster")))

    def take(self, rows: slice | Flags | Ints) -> "Block":
        def taken(values: Any) -> Any:
            return None if values is None else values[rows]

        z, y, row_weights, offset = map(taken, (self.z, self.y, self.row_weights, self.offset))
        times = self.times and self.times.take(rows)
        return Block(z, y, row_weights, offset, times, *map(taken, (self.person, self.blur, self.cluster)))

    @property
    def at_risk(self) -> Times:
        if self.times is None:
            raise ValueError("the outcome is no time to event")
        return self.times


def gram_with(z: Any, row_weights: Floats | None) -> Floats:
    """z'·diag(row_weights)·z, for weights that are not negative."""
    if not isinstance(z, np.ndarray):
        return np.asarray(z.gram(row_weights))
    rooted = z if row_weights is None else z * np.sqrt(np.maximum(row_weights, 0.0))[:, None]
    return np.asarray(rooted.T @ rooted)
