"""The rule on weights that depend on a fit, such as those of a logistic model's steps or of robust errors.

They are not known until the fit arises, so they are judged then. Under masks, a site whose own people are too few asks
for the pooled totals, and judges its largest weight against those.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from silofit_client.rules.inputs import Limits, Stream, totals_by_person
from silofit_client.rules.leverage import MOST_LEVERAGE


@dataclass(frozen=True)
class Weighting:
    """A sum in which each row counts by a weight that depends on the fit."""

    what: str
    cure: str
    stream: Stream
    must_spread: bool = False  # over min_rows people's worth, since the server could shape them around a few
    may_be_impossible: bool = False  # where a weight is not finite, the answer holds that fact and no sum


class Totals(NamedTuple):
    weights: float
    squares: float
    people: float  # who have any weight


class Weighed:
    """One weighting, added up by person."""

    def __init__(self, weighting: Weighting) -> None:
        """Raises FloatingPointError for weights that cannot be judged."""
        self._weighting = weighting
        self._largest = 0.0
        totals = np.zeros(3)
        for weights in totals_by_person(weighting.stream()):
            if not np.isfinite(weights).all():
                if not weighting.may_be_impossible:
                    raise FloatingPointError(weighting.what)
                self._largest, totals = 0.0, np.zeros(3)
                break
            weights = np.minimum(weights, 1e30)
            self._largest = max(self._largest, float(weights.max(initial=0.0)))
            totals += weights.sum(), weights @ weights, np.count_nonzero(weights)
        self.totals = Totals(*totals.tolist())

    def refusal(self, totals: Totals, limits: Limits) -> str | None:
        """Judge it against the site's own totals, or the pooled ones."""
        what = self._weighting.what
        cure = self._weighting.cure
        if not self._largest:
            return None
        if self._largest > MOST_LEVERAGE * totals.weights:
            return f"leverage: one person holds nearly all of {what}. {cure}"
        if self._weighting.must_spread and totals.weights**2 < limits.min_rows * totals.squares * (1 - 1e-9):
            return f"min_rows = {limits.min_rows}: {what} rest on too few people. {cure}"
        if totals.people < limits.min_level_rows:
            return f"min_level_rows = {limits.min_level_rows}: {what} are those of too few people. {cure}"
        return None
