"""Models of a time to event: Cox's, and the flexible parametric one with its survival predictions."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import model_validator

from silofit_common.arrays import Floats
from silofit_common.design.selection import OFFSET
from silofit_common.figures import number
from silofit_common.likelihoods.over_time import ByThen, Figure, FittedHazard
from silofit_common.maths.natural_spline import spline_basis
from silofit_common.names import counted, joined_by_and
from silofit_common.results.baseline import BaselineModel
from silofit_common.results.estimates import Coefficient, JointTest
from silofit_common.results.record import Section, Sentences
from silofit_common.results.score_tests import ScoreTests

SMOOTH_CURVE = "a smooth estimate of the pooled Kaplan-Meier curve"
ROUGH_CURVE = "a smooth function that only roughly follows the pooled Kaplan-Meier curve"


def concordance_of(pairs: Floats) -> float | None:
    """Return Harrell's C from the counts of pairs that are ranked rightly, wrongly and alike, if there are any."""
    return float((pairs[0] + pairs[2] / 2) / pairs[:3].sum()) if pairs.any() else None


def concordance_error_of(pairs: Floats) -> float | None:
    """Return its standard error by the infinitesimal jackknife, from the three further totals over the people."""
    if (concordance := concordance_of(pairs)) is None:
        return None
    return float(np.sqrt(abs(pairs[3:] @ [1, -2 * concordance, concordance**2])) / pairs[:3].sum())


class HazardsModel(BaselineModel):
    events: int
    person_time: float  # in the unit of the time
    other_endings: list[str] = []  # the levels that count as censored, though nothing states that they mean it

    @property
    def sections(self) -> list[Section]:
        line = f"{self.events:,} events in a total time at risk of {number(self.person_time, 6)}."
        return [Sentences(lines=[line]), *super().sections]

    def paper_figures(self) -> dict[str, str]:
        return {"Events": f"{self.events:,}", "Total time at risk": number(self.person_time, 6)}


class FineGrayModel(HazardsModel):
    """The first level of its status is censored, the next is the event, and the others compete."""

    kind: str = "fine-gray"

    @property
    def competing_levels(self) -> Sequence[str]:
        return self.derived[self.target].labels[2:]

    def explanations(self) -> list[str]:
        return [
            "Each site has its own baseline, so people are compared only within a site.",
            "A ratio over 1 says that the event's cumulative incidence is higher.",
        ]

    def methods(self) -> list[str]:
        return [
            f"It took {joined_by_and(self.competing_levels)} as competing, and was stratified by site, with each "
            "site's own censoring weights (Zhou et al. 2011). Ties were handled by Efron's method."
        ]


class CoxModel(HazardsModel):
    kind: str = "cox"

    concordance: float | None = None  # Harrell's C, over the pairs within a site and a stratum
    concordance_error: float | None = None
    proportional_hazards: dict[str, JointTest] = {}  # for each term, and for all
    time_transform: str  # of those tests

    @property
    def sections(self) -> list[Section]:
        ranking = [] if self.concordance is None else [f"Concordance within sites {self._concordance_in_words}."]
        return [*super().sections, Sentences(lines=ranking), self._tests]

    @property
    def _concordance_in_words(self) -> str:
        if self.concordance is None:
            return ""
        line = Coefficient.of("", self.concordance, self.concordance_error, math.inf)
        if line.low is None or line.high is None:
            return f"{self.concordance:.3f}"
        return f"{self.concordance:.3f} ({max(line.low, 0):.3f} to {min(line.high, 1):.3f})"

    @property
    def _tests(self) -> ScoreTests:
        caption = (
            f"The test of proportional hazards, with time transformed by {self.time_transform}. A small p says that a "
            "hazard ratio changes over time:"
        )
        return ScoreTests(terms=self.proportional_hazards, heading="changes over time", caption=caption)

    def explanations(self) -> list[str]:
        lines = ["Each site has its own baseline hazard, so people are compared only within a site."]
        if self.concordance is not None:
            lines.append("The concordance is Harrell's, over such pairs.")
        if self.proportional_hazards:
            lines.append(
                f"The test of proportional hazards is Grambsch and Therneau's, of all the terms, with time transformed "
                f"by {self.time_transform}."
            )
        return lines

    def methods(self) -> list[str]:
        tested = f" We tested proportional hazards with time transformed by {self.time_transform}."
        return [f"Ties were handled by Efron's method.{tested * bool(self.proportional_hazards)}"]

    def paper_figures(self) -> dict[str, str]:
        figures = super().paper_figures() | {"Concordance": self._concordance_in_words}
        if self.test_figures:
            figures["Held-out concordance"] = number(self.test_figures.concordance, 3)
        return figures | {"Test of proportional hazards, p": self._tests.p_of_all}


class FlexibleModel(HazardsModel):
    """Its `baseline` is the log cumulative hazard at each knot."""

    kind: str = "flexible"

    baseline_knots: list[float]  # in the unit of the time
    competing: "FlexibleModel | None" = None  # the model of the competing causes' hazard, with the same terms

    @property
    def competing_levels(self) -> Sequence[str]:
        return (self.options.competing or ()) if self.competing else ()

    def explanations(self) -> list[str]:
        own = " Each site's hazard is a multiple of it." * bool(self.site_intercepts)
        return [f"All the sites share one baseline hazard, which is a spline in log time (Royston and Parmar).{own}"]

    def methods(self) -> list[str]:
        df = counted(len(self.baseline_knots) - 1, "degree")
        lines = [f"Its hazards were proportional, and all sites shared a baseline: a spline with {df} of freedom."]
        if self.competing:
            lines.append(
                f"The hazard of {joined_by_and(self.competing_levels)} had a second such model, and cumulative "
                "incidence follows from the two."
            )
        return lines

    @model_validator(mode="after")
    def _check_knots(self) -> Self:
        knots = self.baseline_knots
        if len(knots) != len(self.baseline) or len(knots) < 2 or not (np.diff([0, *knots]) > 0).all():
            raise ValueError("its baseline does not fit its knots")
        if self.competing and self.competing.terms.keys() != self.terms.keys():
            raise ValueError("its causes have different terms")
        return self

    @property
    def sections(self) -> list[Section]:
        knots = ", ".join(number(each, 4) for each in self.baseline_knots)
        line = f"The baseline is a natural spline in log time, with knots at {knots}."
        return [*super().sections, Sentences(lines=[f"{line} Log-likelihood {number(self.log_likelihood, 7)}."])]

    def centred_coefficients(self, time: float | None) -> Floats:
        assert time
        at_the_means = np.append(self.term_means, 0.0)[None]
        intercepts = [self.log_hazard(at_the_means, time, site)[1] for site in self.site_intercepts or [None]]
        return np.vstack([*intercepts, np.eye(len(self.centred_values))[len(self.centred_values) - len(self.terms) :]])

    def log_hazard(self, design: Floats, time: float, site: str | None) -> tuple[Floats, Floats]:
        """Return each row's log cumulative hazard at this time, and its derivatives in `centred_values`."""
        rows = self.centred_rows(design[:, : len(self.terms)], site)
        rows[:, : len(self.baseline)] = spline_basis(np.log(self.baseline_knots), np.log([time]))
        return rows @ self.centred_values + (design[:, -1] if OFFSET in self.derived else 0.0), rows

    def hazard(self) -> FittedHazard:
        return FittedHazard(knots=tuple(self.baseline_knots), values=self.centred_values)

    @property
    def of_each_cause(self) -> list["FlexibleModel"]:
        return [self, *filter(None, [self.competing])]

    @property
    def covariance_of_the_causes(self) -> Floats:
        """That of their `centred_values`, one after the other. The causes' likelihoods are independent."""
        from scipy.linalg import block_diag

        return np.asarray(block_diag(*(each.centred_covariance for each in self.of_each_cause)))

    def by_then(self, figure: Figure, design: Floats, time: float, site: str | None) -> ByThen:
        """Return each row's cumulative incidence by this time, or its mean time without an event of any cause."""
        z = self.centred_rows(design[:, : len(self.terms)], site)[:, len(self.baseline) :]
        offset = design[:, -1] if OFFSET in self.derived else 0.0
        return figure([each.hazard() for each in self.of_each_cause], z, offset, time)
