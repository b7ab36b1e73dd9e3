"""Models whose intercept gives way to a baseline: a hazard over time, or the thresholds between ordered levels."""

from typing import Self

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.figures import number
from silofit_common.results.model import ModelFile
from silofit_common.results.record import Section, Sentences
from silofit_common.text_table import TextTable


class HeldOutFigures(Section):
    rows: int
    log_likelihood: float
    concordance: float | None = None

    def tables(self) -> list[TextTable]:
        figures = {"held-out rows": f"{self.rows:,}", "log-likelihood": number(self.log_likelihood, 7)}
        if self.concordance is not None:
            figures["concordance within sites"] = f"{self.concordance:.3f}"
        return [TextTable(list(figures), [list(figures.values())], "On the rows that it was not fitted to:")]


class BaselineModel(ModelFile):
    """`intercept` only centres the terms, so that a fitted value is a ratio to a row with the pooled means.

    `site_intercepts` say how far each site lies from the baseline, which is that of their mean.
    """

    gives_only_ratios = True

    baseline: list[float] = []  # for that row. `centred_covariance` is of these, and then of the `values`
    log_likelihood: float
    test_figures: HeldOutFigures | None = None

    @property
    def has_intercept(self) -> bool:
        return False

    @property
    def predicted_link(self) -> str:
        return "log"

    @property
    def fitted_value(self) -> str:
        return f"{self.loss.ratio} to a row with every term at its pooled mean"

    @property
    def sections(self) -> list[Section]:
        sites = ["A site's intercept compares it with the mean of the sites' intercepts."]
        own = [Sentences(lines=sites) if self.site_intercepts else None, self.test_figures]
        return [*super().sections, *filter(None, own)]

    def intercept_at(self, site: str) -> float:
        return self.intercept + (self.site_intercepts or {}).get(site, 0.0)

    def intercept_shares(self, site: str | None) -> list[float]:
        return [float(name == site) for name in self.site_intercepts or ()]

    def centred_rows(self, terms: Floats, site: str | None) -> Floats:
        before = [*np.zeros(len(self.baseline)), *self.intercept_shares(site)]
        return np.hstack([np.tile(before, (len(terms), 1)), terms - self.term_means])

    @property
    def centred_values(self) -> Floats:
        return np.array([*self.baseline, *self.values.values()])

    @property
    def centred_covariance(self) -> Floats:
        assert self.inference
        return np.array(self.inference.centred_covariance).reshape((len(self.centred_values),) * 2)

    def with_centred_values(self, values: Floats) -> Self:
        baseline, sites, slopes = np.split(values, [len(self.baseline), len(values) - len(self.terms)])
        changes = {
            "baseline": baseline.tolist(),
            "site_intercepts": self.site_intercepts and dict(zip(self.site_intercepts, sites.tolist(), strict=True)),
            "intercept": -float(slopes @ self.term_means),
        }
        return self.model_copy(update=changes)
