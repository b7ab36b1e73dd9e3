"""A proportional odds model, with the signs of R's MASS::polr: logit P(y ≤ level) = threshold − x·β."""

from itertools import pairwise
from typing import Self

import numpy as np
from pydantic import model_validator

from silofit_common.arrays import Floats
from silofit_common.figures import number
from silofit_common.likelihoods.links import LOGIT
from silofit_common.results.baseline import BaselineModel
from silofit_common.results.estimates import JointTest
from silofit_common.results.record import Section
from silofit_common.results.score_tests import ScoreTests
from silofit_common.text_table import TextTable


class Thresholds(Section):
    levels: tuple[str, ...]
    estimates: dict[str, float]
    errors: dict[str, float]
    deviance: float

    def facts(self) -> list[str]:
        order = " < ".join(self.levels)
        return [f"An odds ratio over 1 points to a later level of {order}. Deviance {number(self.deviance, 7)}."]

    def tables(self) -> list[TextTable]:
        lines = [[name, number(each, 6), number(self.errors.get(name), 4)] for name, each in self.estimates.items()]
        return [TextTable(["threshold", "log odds", "std error"], lines, "The thresholds between the levels:")]


class OrdinalModel(BaselineModel):
    """Its `baseline` holds the thresholds too, at the terms' means."""

    kind: str = "ordinal"

    thresholds: dict[str, float] = {}
    threshold_errors: dict[str, float] = {}
    proportional_odds: dict[str, JointTest] = {}  # the score test for each term, and for all

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if self.target not in self.derived or len(self.outcome_levels) != len(self.baseline) + 1:
            raise ValueError("its thresholds do not fit its levels")
        return self

    @property
    def outcome_levels(self) -> tuple[str, ...]:
        return self.derived[self.target].labels

    @property
    def sections(self) -> list[Section]:
        figures = {"estimates": self.thresholds, "errors": self.threshold_errors}
        thresholds = Thresholds(levels=self.outcome_levels, deviance=-2 * self.log_likelihood, **figures)
        return [thresholds, *super().sections, self._tests]

    @property
    def _tests(self) -> ScoreTests:
        caption = "The score test of proportional odds. A small p says that an odds ratio differs between thresholds:"
        return ScoreTests(terms=self.proportional_odds, heading="differs by threshold", caption=caption)

    def methods(self) -> list[str]:
        return ["We checked proportional odds by the score test."] * bool(self.proportional_odds)

    def with_centred_values(self, values: Floats) -> Self:
        model = super().with_centred_values(values)
        names = [f"{lower}|{upper}" for lower, upper in pairwise(self.outcome_levels)]
        rows = -self.centred_rows(np.zeros((len(names), len(self.terms))), None)
        rows[:, : len(names)] = np.eye(len(names))
        model.thresholds = dict(zip(names, (rows @ values).tolist(), strict=True))
        if model.inference:
            errors = np.sqrt(np.abs(np.diag(rows @ model.centred_covariance @ rows.T)))
            model.threshold_errors = dict(zip(names, errors.tolist(), strict=True))
        return model

    def paper_figures(self) -> dict[str, str]:
        return {"Order": " < ".join(self.outcome_levels), "Test of proportional odds, p": self._tests.p_of_all}

    def explanations(self) -> list[str]:
        own = " Each site has its own intercept." * bool(self.site_intercepts)
        return [f"An odds ratio over 1 points to a later level of the outcome.{own}"]

    def probabilities(self, eta: Floats) -> Floats:
        """Return each level's chance, in a column. `eta` is the linear predictor, with the centring `intercept`."""
        up_to = LOGIT.to_mean(np.array(self.baseline) - eta[:, None])
        return np.asarray(np.diff(up_to, prepend=0.0, append=1.0))
