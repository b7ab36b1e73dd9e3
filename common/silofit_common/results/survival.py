"""Models of a time to event: Cox's, and the flexible parametric one with its survival predictions."""

from typing import Self

import numpy as np
from pydantic import model_validator

from silofit_common.arrays import Floats
from silofit_common.design.selection import OFFSET
from silofit_common.figures import number, p_value
from silofit_common.maths.natural_spline import spline_basis
from silofit_common.names import counted
from silofit_common.results.baseline import BaselineModel
from silofit_common.results.estimates import JointTest
from silofit_common.results.record import Section, Sentences
from silofit_common.text_table import TextTable

ALL_TERMS = "(all)"
SMOOTH_CURVE = "a smooth estimate of the pooled Kaplan-Meier curve"
ROUGH_CURVE = "a smooth function that only roughly follows the pooled Kaplan-Meier curve"
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(60)


def concordance_of(pairs: Floats) -> float | None:
    """Return Harrell's C from the counts of pairs that are ranked rightly, wrongly and alike, if there are any."""
    return float((pairs[0] + pairs[2] / 2) / pairs.sum()) if pairs.any() else None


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


class ProportionalHazards(Section):
    terms: dict[str, JointTest]
    time_transform: str

    def tables(self) -> list[TextTable]:
        lines = [
            [term, number(each.statistic, 4), f"{each.df[0]}", p_value(each.p)] for term, each in self.terms.items()
        ]
        caption = (
            f"The test of proportional hazards, with time transformed by {self.time_transform}. A small p says that a "
            "hazard ratio changes over time:"
        )
        return [TextTable(["changes over time", "χ²", "df", "p"], lines, caption)] if lines else []


class CoxModel(HazardsModel):
    kind: str = "cox"

    concordance: float | None = None  # Harrell's C, over the pairs within a site and a stratum
    proportional_hazards: dict[str, JointTest] = {}  # for each term, and for all
    time_transform: str  # of those tests

    @property
    def sections(self) -> list[Section]:
        ranking = [] if self.concordance is None else [f"Concordance within sites {self.concordance:.3f}."]
        tests = ProportionalHazards(terms=self.proportional_hazards, time_transform=self.time_transform)
        return [*super().sections, Sentences(lines=ranking), tests]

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
        figures = super().paper_figures() | {"Concordance": number(self.concordance, 3)}
        if self.test_figures:
            figures["Held-out concordance"] = number(self.test_figures.concordance, 3)
        if self.proportional_hazards:
            *_, of_all_terms = self.proportional_hazards.values()
            figures["Test of proportional hazards, p"] = p_value(of_all_terms.p)
        return figures


class FlexibleModel(HazardsModel):
    """Its `baseline` is the log cumulative hazard at each knot."""

    kind: str = "flexible"

    baseline_knots: list[float]  # in the unit of the time

    def explanations(self) -> list[str]:
        own = " Each site's hazard is a multiple of it." * bool(self.site_intercepts)
        return [f"All the sites share one baseline hazard, which is a spline in log time (Royston and Parmar).{own}"]

    def methods(self) -> list[str]:
        df = counted(len(self.baseline_knots) - 1, "degree")
        return [f"Its hazards were proportional, and all sites shared a baseline: a spline with {df} of freedom."]

    @model_validator(mode="after")
    def _check_knots(self) -> Self:
        knots = self.baseline_knots
        if len(knots) != len(self.baseline) or len(knots) < 2 or not (np.diff([0, *knots]) > 0).all():
            raise ValueError("its baseline does not fit its knots")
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

    def restricted_mean(self, design: Floats, time: float, site: str | None) -> tuple[Floats, Floats]:
        """Return each row's mean time without the event up to this time, and its derivatives in `centred_values`."""
        means = np.zeros(len(design))
        slopes = np.zeros((len(design), len(self.centred_values)))
        for node, weight in zip((_NODES + 1) / 2, _NODE_WEIGHTS / 2, strict=True):
            logs, rows = self.log_hazard(design, time * node**2, site)  # the square puts more nodes near the start
            area = 2 * time * node * weight * np.exp(-np.exp(logs))
            means += area
            slopes -= rows * (area * np.exp(logs))[:, None]
        return means, slopes
