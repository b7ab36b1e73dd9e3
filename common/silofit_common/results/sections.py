"""The sections that only some results have."""

import math
from itertools import combinations

from silofit_common.figures import number, p_value
from silofit_common.names import counted
from silofit_common.results.estimates import Coefficient, JointTest
from silofit_common.results.inference import spelled_df
from silofit_common.results.record import Record, Section
from silofit_common.text_table import TextTable


class RandomEffects(Section):
    sd: dict[str, float]  # the intercept first
    correlations: list[list[float]]
    residual_sd: float | None = None
    icc: float | None = None  # with random slopes, at the features' means. For a family, on the scale of its link
    criterion: float  # −2 times the restricted log-likelihood, or for a family the log-likelihood
    singular: bool = False  # a variance is zero, or a correlation is ±1
    sites: dict[str, dict[str, float]] = {}  # the effects of those that share theirs
    group: str | None = None  # the column whose groups have the effects, if they are not the sites
    groups: int | None = None  # how many there are

    @property
    def groups_in_words(self) -> str:
        return f"{self.group} ({self.groups:,})" if self.group else "site"

    def facts(self) -> list[str]:
        others = "groups" if self.group else "sites"
        parts = [
            f"sd of {name} {number(sd, 4) if sd else f'0 (no variation between {others})'}"
            for name, sd in self.sd.items()
        ]
        for (row, first), (column, second) in combinations(enumerate(self.sd), 2):
            parts.append(f"correlation of {first} and {second} {self.correlations[row][column]:.3f}")
        if self.residual_sd:
            parts.append(f"residual sd {number(self.residual_sd, 4)}")
        if self.icc is not None:
            parts.append(f"ICC {self.icc:.3f}")
        what = f"Random effects of {self.groups:,} groups by {self.group}" if self.group else "Random site effects"
        return [f"{what}: {', '.join(parts)}.", "Errors by site are those of the fixed part alone."]

    def tables(self) -> list[TextTable]:
        lines = [[site, *(number(value, 4) for value in own.values())] for site, own in self.sites.items()]
        return (
            [
                TextTable(
                    ["site", *self.sd],
                    lines,
                    "How far each site lies from the coefficients above, where it shares that:",
                )
            ]
            if lines
            else []
        )


class Heterogeneity(Record):
    """One coefficient over the sites' own fits, pooled by random-effects meta-analysis."""

    estimate: float
    se: float
    df: int | None = None  # of its t interval. None is for a normal one
    tau2: float
    q: float
    q_p: float
    i2: float
    sites: dict[str, tuple[float, float]] = {}  # each one's estimate and standard error
    without: dict[str, float] = {}  # the pooled fit's coefficient with that site left out

    def line(self, term: str) -> Coefficient:
        return Coefficient.of(term, self.estimate, self.se, self.df or math.inf)


class MetaAnalysis(Section):
    terms: dict[str, Heterogeneity]

    def tables(self) -> list[TextTable]:
        headings = [
            "meta-analysis",
            "sites",
            "coefficient",
            "std error",
            "95% low",
            "95% high",
            "τ²",
            "Q",
            "p of Q",
            "I²",
            "pooled, less one site",
        ]
        lines = []
        for term, each in self.terms.items():
            line = each.line(term)
            figures = [number(value, 4) for value in (each.estimate, each.se, line.low, line.high, each.tau2, each.q)]
            without = each.without.values()
            ends = f"{number(min(without), 4)} to {number(max(without), 4)}" if without else ""
            lines.append([term, str(len(each.sites) or ""), *figures, p_value(each.q_p), f"{each.i2:.0%}", ends])
        return [TextTable(headings, lines, "The sites' own fits, pooled by random-effects meta-analysis:")]


class JointTests(Section):
    terms: dict[str, JointTest]
    heading: str = "joint test"
    caption: str = "Each term of several columns, tested as a whole:"

    def tables(self) -> list[TextTable]:
        statistic = "F" if any(len(test.df) > 1 for test in self.terms.values()) else "Wald χ²"
        lines = [
            [term, number(test.statistic, 4), ", ".join(spelled_df(each) for each in test.df), p_value(test.p)]
            for term, test in self.terms.items()
        ]
        return [TextTable([self.heading, statistic, "df", "p"], lines, self.caption)]


class Univariable(Record):
    """Each term's fit by itself, on the model's rows."""

    estimates: dict[str, tuple[float, float | None, float | None]] = {}  # each with its error and its t test's df
    tests: dict[str, JointTest] = {}

    def line(self, term: str) -> Coefficient | None:
        estimate, error, df = self.estimates[term]
        return None if error is None else Coefficient.of(term, estimate, error, df or math.inf)


class WorkingCorrelation(Section):
    """Of a fit by GEE."""

    correlation: float
    scale: float  # the mean of the squared Pearson residuals
    clusters: int

    def facts(self) -> list[str]:
        return [
            f"GEE with an exchangeable correlation of {number(self.correlation, 4)} within {self.clusters:,} clusters, "
            f"and a scale of {number(self.scale, 4)}."
        ]


class ExtraParameters(Section):
    """Those that a likelihood has besides the coefficients."""

    estimates: dict[str, float]
    errors: dict[str, float | None]

    def facts(self) -> list[str]:
        lines = []
        for name, estimate in self.estimates.items():
            error = self.errors.get(name)
            precision = "" if error is None else f", with a standard error of {number(error, 4)}"
            lines.append(f"{name.capitalize()} is {number(estimate, 6)}{precision}.")
        return lines


class Imputation(Section):
    count: int
    cycles: int
    df: dict[str, float]  # Barnard and Rubin's, for each coefficient
    missing_information: dict[str, float]

    def facts(self) -> list[str]:
        worst = max(self.missing_information.values(), default=0.0)
        return [
            f"{self.count} imputations are pooled by Rubin's rules. The largest share of missing information is "
            f"{worst:.0%}. Figures of fit are those of the first completed table."
        ]


class Privacy(Section):
    """The guarantee for each row, against anybody who sees all that the server saw."""

    epsilon: float
    delta: float
    unit: str = "one row"
    honest_sites: int  # it holds if this many add their share of the noise and keep it secret. 1 is the row's own
    rows: int  # with noise

    def in_words(self) -> str:
        if self.honest_sites > 1:
            trust = f"It assumes that {self.honest_sites} of the sites add their share of the noise and keep it secret."
        else:
            trust = "Each site adds enough noise alone, so it assumes nobody else honest."
        return f"Differential privacy: ε = {self.epsilon:.3g} and δ = {self.delta:g}, for {self.unit}. {trust}"

    def facts(self) -> list[str]:
        return [f"{self.in_words()} About {counted(self.rows, 'row')} took part."]


class GlmRecord(Section):
    deviance: float
    null_deviance: float | None = None
    aic: float | None = None
    dispersion: float | None = None  # Pearson's χ² over the residual degrees of freedom
    events: float | None = None
    auc: float | None = None
    test_auc: float | None = None
    calibration: list[tuple[float, float, int]] = []  # by tenth of the rows: fitted share, observed share, rows

    def facts(self) -> list[str]:
        null = "" if self.null_deviance is None else f" (null {number(self.null_deviance, 7)})"
        parts = [f"Deviance {number(self.deviance, 7)}{null}"]
        if self.aic is not None:
            parts.append(f"AIC {number(self.aic, 7)}")
        if self.events is not None:
            parts.append(f"{number(self.events, 9)} events")
        if self.auc is not None:
            parts.append(f"AUC {self.auc:.3f}")
        elif self.dispersion:
            parts.append(f"dispersion {number(self.dispersion, 4)}")
        if self.test_auc is not None:
            parts.append(f"held-out AUC {self.test_auc:.3f}")
        return [", ".join(parts) + "."]


class CrossValidation(Record):
    """The path that cross-validation tried, and the penalty that it chose."""

    folds: int
    l1: float
    l2: float
    path: list[tuple[float, float, float]]  # l1, l2, held-out loss


class Histogram(Record):
    edges: list[float]
    counts: list[int]  # one more than the edges: the outer bins are open
