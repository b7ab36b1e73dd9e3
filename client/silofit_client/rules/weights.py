"""The rule on weights that depend on a fit, such as those of a logistic model's steps or of robust errors.

They are not known until the fit arises, so they are judged then. Under masks, a site whose own people are too few asks
for the pooled totals, and judges its largest weight against those. No site is taken out of them.
"""

from dataclasses import dataclass

import numpy as np

from silofit_client.rules.inputs import Limits, Stream, Totals, WeightsByPerson
from silofit_client.rules.leverage import MOST_LEVERAGE


@dataclass(frozen=True)
class Weighting:
    """A sum in which each row counts by a weight that depends on the fit."""

    what: str
    cure: str
    stream: Stream
    must_spread: bool = False  # over min_rows people's worth, since the server could shape them around a few
    may_be_impossible: bool = False  # where a weight is not finite, the answer holds that fact and no sum


class Weighed:
    """One weighting, added up by person."""

    def __init__(self, weighting: Weighting) -> None:
        """Raises FloatingPointError for weights that cannot be judged."""
        self._weighting = weighting
        by_person = WeightsByPerson()
        self._has_rows = False
        for block in weighting.stream():
            self._has_rows |= len(block.weights) > 0
            if not np.isfinite(block.weights).all():
                if not weighting.may_be_impossible:
                    raise FloatingPointError(weighting.what)
                by_person, self._has_rows = WeightsByPerson(), False
                break
            by_person.add(block)
        self._largest, self.totals = by_person.close()

    def refusal(self, totals: Totals, limits: Limits) -> str | None:
        """Judge it against the site's own totals, or the pooled ones."""
        what = self._weighting.what
        cure = self._weighting.cure
        if not self._largest:
            # Coefficients that are so steep make a step, and two such steps differ by the people between them.
            is_a_step = self._weighting.must_spread and self._has_rows
            return f"leverage: {what} are all zero. {cure}" if is_a_step else None
        if self._largest > MOST_LEVERAGE * totals.weights:
            return f"leverage: one person holds nearly all of {what}. {cure}"
        if self._weighting.must_spread and totals.weights**2 < limits.min_rows * totals.squares * (1 - 1e-9):
            return f"min_rows = {limits.min_rows}: {what} rest on too few people. {cure}"
        if totals.people < limits.min_level_rows:
            return f"min_level_rows = {limits.min_level_rows}: {what} are those of too few people. {cure}"
        return None
