"""The rule on weights that depend on a fit, such as those of a logistic model's steps or of robust errors.

They are not known until the fit arises, so they are judged then. Under masks they are judged against the pooled total.
"""

from collections.abc import Sequence

import numpy as np

from silofit_client.answers.footprint import Weighting
from silofit_client.gate.leverage import MOST_LEVERAGE
from silofit_client.gate.parts import people_of
from silofit_client.gate.policy import Policy
from silofit_client.rows.selected import Rows
from silofit_common.statistics.masking import Group
from silofit_common.statistics.request import FaultError, refusal

Totals = tuple[float, float, float]  # of the people's weights, of their squares, and of the people who have any


class Weighed:
    """One weighting, by person."""

    def __init__(self, weighting: Weighting, rows: Rows | None, policy: Policy) -> None:
        self._weighting = weighting
        self._policy = policy
        weights = np.abs(weighting.row_weights())
        if not np.isfinite(weights).all():  # the sum is then not sent
            weights = np.zeros(0)
        if rows is not None and not rows.large and len(weights) == len(rows.train):
            people = people_of(rows, policy.person)
            if people is not None:
                weights = np.bincount(np.unique(people[rows.train], return_inverse=True)[1], weights)
        weights = np.minimum(weights, 1e30)
        self._largest = float(weights.max(initial=0.0))
        self.totals: Totals = float(weights.sum()), float(weights @ weights), float(np.count_nonzero(weights))

    def refusal(self, totals: Totals) -> FaultError | None:
        """Against the site's own totals, or the pooled ones."""
        total, squares, people = totals
        policy = self._policy
        what = self._weighting.what
        cure = self._weighting.cure
        if not self._largest:
            return None
        if self._largest > MOST_LEVERAGE * total:
            return refusal("leverage", f"one person holds nearly all of {what}. {cure}")
        if self._weighting.spread and total**2 < policy.min_rows * squares * (1 - 1e-9):
            return refusal(f"min_rows = {policy.min_rows}", f"{what} rest on too few people. {cure}")
        if people < policy.min_level_rows:
            return refusal(f"min_level_rows = {policy.min_level_rows}", f"{what} are those of too few people. {cure}")
        return None


def check_weights(weighed: Sequence[Weighed], group: Group | None) -> None:
    """Raises FaultError: a refusal, or a doubt that asks the server for the pooled totals."""
    for place, each in enumerate(weighed):
        problem = each.refusal(each.totals)
        if problem and group:
            if group.weights is None or len(group.weights) != len(weighed):
                raise FaultError("doubt", "its own rows are too few for these weights", weightings=len(weighed))
            problem = each.refusal(group.weights[place])
        if problem:
            raise problem
