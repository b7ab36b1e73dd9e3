"""model.json: everything that prediction and the report need. docs/files.md describes it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import model_validator

from silofit_common.arrays import Floats
from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import INTERCEPT, site_intercept
from silofit_common.design.schema import ColumnSchema
from silofit_common.design.selection import OFFSET, Cleaning, ColumnType
from silofit_common.errors import InputError
from silofit_common.formula.status import event_of
from silofit_common.formula.tree import Expr, column_named
from silofit_common.formula.wording import condition_in_words
from silofit_common.likelihoods.loss import Loss
from silofit_common.migrations.formats import MODEL_FORMAT
from silofit_common.names import counted
from silofit_common.results.estimates import Coefficient, Estimates, JointTest
from silofit_common.results.exposure import Effects, Periods, Subgroups
from silofit_common.results.inference import CovarianceMatrix, Inference
from silofit_common.results.linearity import linearity_test
from silofit_common.results.record import Section
from silofit_common.results.result import Result
from silofit_common.results.sections import (
    CrossValidation,
    ExtraParameters,
    GlmRecord,
    Heterogeneity,
    Histogram,
    Imputation,
    JointTests,
    MetaAnalysis,
    RandomEffects,
    Univariable,
    WorkingCorrelation,
)
from silofit_common.results.sites import Metrics
from silofit_common.results.terms import FeatureRecord, TermRecord, term_of
from silofit_common.results.validation import Performance
from silofit_common.spec.models import likelihood_of
from silofit_common.spec.strategies import EXACT, strategy_title

APPROXIMATE_ERRORS = (
    "few people have some level or pair of levels, so the sites added small random errors to the sums behind them"
)
NON_LINEARITY = "Each curve against a straight line. A small p says that it bends:"


class ModelFile(Result):
    """A regression of sites that have the same columns. The other kinds of model add to it."""

    file_name = shown_file = "model.json"
    always_written = (*Result.always_written, "coefficients", "standard_errors", "terms", "levels", "reference_levels")
    joined: ClassVar[bool] = False  # its parties held different columns, and were joined by id
    gives_only_ratios: ClassVar[bool] = False  # its fitted values compare a row with another
    needs_every_party: ClassVar[bool] = False  # a prediction needs columns from several parties

    format: int = MODEL_FORMAT
    kind: str = "regression"
    mode: str = "horizontal"

    # The estimates, in the data's own units
    target: str
    link: str = "identity"
    intercept: float
    coefficients: dict[str, float]
    site_intercepts: dict[str, float] | None = None
    extra_parameters: dict[str, float] = {}  # the file has each under its own name
    delta: float | None = None  # the loss's final scale

    # Their uncertainty
    standard_errors: dict[str, float | None] | None = None
    extra_errors: dict[str, float | None] = {}
    covariance: CovarianceMatrix | None = None
    df_resid: int | None = None
    inference: Inference | None = None
    no_inference_reason: str | None = None
    approximate_errors: bool | None = None  # true for the reason in APPROXIMATE_ERRORS
    tests: dict[str, JointTest] = {}

    # How rows become terms
    column_schema: dict[str, ColumnSchema] = {}
    column_types: dict[str, ColumnType] = {}
    terms: dict[str, TermRecord]
    levels: dict[str, list[str]] = {}
    reference_levels: dict[str, str] = {}
    derived: dict[str, Expr] = {}  # how the features, the outcome and the offset that are no columns are worked out
    features: dict[str, FeatureRecord] = {}
    knots: dict[str, list[float]] = {}  # of each spline, with the boundary knots first and last
    empty_cells: dict[str, TermRecord] = {}  # of interactions. The model says nothing of a row in one
    groups: dict[str, list[str]] = {}  # the coefficients of each term of several columns
    target_mean: float = 0.0
    target_sd: float = 0.0
    id_column: str | None = None
    outcome_words: list[str] = []  # of a yes/no outcome in words: the other level, and the event
    event_is_stated: bool = True  # false if only the alphabet chose between them

    flow: dict[str, int] = {}  # the pooled counts of rows that were left out, where sites keep small ones back

    # How well it fits
    rounds: int
    optimum_distance: float | None = None  # of the slopes, in standard units and as a share of the optimum's
    metrics: Metrics | None = None
    test_metrics: Metrics | None = None
    residuals: Histogram | None = None

    glm: GlmRecord | None = None
    random_effects: RandomEffects | None = None
    gee: WorkingCorrelation | None = None
    heterogeneity: dict[str, Heterogeneity] = {}
    imputation: Imputation | None = None
    validation: CrossValidation | None = None
    performance: Performance | None = None  # at each site, of the fit without it
    # For a paper
    level_counts: dict[str, dict[str, tuple[int, int | None]]] = {}  # each category's rows and events, by level
    level_people: dict[str, dict[str, int]] = {}  # and its people, if somebody has several rows
    effects: Effects | None = None
    restricted_means: Effects | None = None  # the mean time without an event, up to the time of the effects
    subgroups: list[Subgroups] = []
    periods: Periods | None = None
    univariable: Univariable | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_extra_parameters(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or not isinstance(names := stored.get("extra_errors"), dict):
            return stored
        extra = {name: stored[name] for name in names if name in stored}
        return {"extra_parameters": extra} | {name: value for name, value in stored.items() if name not in extra}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if set(self.coefficient_names) != self.coefficients.keys():
            raise ValueError("its terms and its coefficients have different names")
        read = (pair for record in self.terms.values() for pair in term_of(record).reads)
        if any(level is not None and level not in self.levels.get(column, ()) for column, level in read):
            raise ValueError("a term has a level that is not among its levels")
        if self.extra_parameters.keys() != self.extra_errors.keys():
            raise ValueError("a parameter of its family is missing")
        return self

    @property
    def coefficient_names(self) -> list[str]:
        return list(self.terms)

    def coefficients_of(self, terms: Iterable[str]) -> list[str]:
        """Return the names of the coefficients that these terms have."""
        return list(terms)

    def comparisons(self) -> dict[str, "ModelFile"]:
        """Return the models with one coefficient for each term that it is made of, by what tells them apart."""
        return {"": self}

    def stored(self) -> dict[str, Any]:
        keys = super().stored()
        extra = keys.pop("extra_parameters", {})
        return {**keys, **extra}

    @property
    def method(self) -> str:
        """A word for how it was fitted."""
        return "Blurred" if self.blurred and self.options.strategy == EXACT else strategy_title(self.options.strategy)

    @property
    def event(self) -> Expr:
        """The condition that the events meet, if the outcome is yes or no, or a time to event."""
        return event_of(self.derived.get(self.target) or column_named(self.target))

    @property
    def has_event(self) -> bool:
        """Whether each row has the event or not. A count or a share of trials is no such outcome."""
        outcome = self.loss.outcome
        is_zero_or_one = self.privacy is not None or is_binary(self.target_mean, self.target_sd)
        return outcome.is_timed or (outcome.is_yes_or_no and is_zero_or_one)

    @property
    def competing_levels(self) -> Sequence[str]:
        """The levels of a status that it takes to rule the event out."""
        return ()

    @property
    def predicted_link(self) -> str:
        """The link by which `intercept` and the coefficients give a row's fitted value."""
        return self.link

    @property
    def fitted_value(self) -> str:
        """What that value is, in words."""
        return f"probability of {condition_in_words(self.event)}" if self.has_event else f"fitted {self.target}"

    def intercept_at(self, site: str) -> float:
        return (self.site_intercepts or {}).get(site, self.intercept)

    def intercept_shares(self, site: str | None) -> list[float]:
        """Return how much each of the intercepts counts, at this site or at a typical one."""
        if not (own := self.site_intercepts):
            return [1.0]
        if site is None:
            return [self.sites[name].rows / sum(self.sites[each].rows for each in own) for name in own]
        return [float(name == site) for name in own]

    def centred_rows(self, terms: Floats, site: str | None) -> Floats:
        """Return the rows that go with `centred_covariance`."""
        if not self.has_intercept:
            return terms
        return np.hstack([np.tile(self.intercept_shares(site), (len(terms), 1)), terms - self.term_means])

    @property
    def term_means(self) -> Floats:
        return np.array([term.mean for term in self.terms.values()])

    @property
    def sds_by_coefficient(self) -> dict[str, float]:
        """The sd of the term that each slope goes with."""
        return {name: term.sd for name, term in self.terms.items()}

    @property
    def centred_values(self) -> Floats:
        """The estimates that go with `centred_covariance`: the intercepts are taken at the terms' means."""
        values = self.estimates.values.copy()
        intercepts = len(values) - len(self.terms)
        values[:intercepts] += values[intercepts:] @ self.term_means
        return values

    def centred_coefficients(self, time: float | None) -> Floats:
        """Return the matrix that turns `centred_values` into intercepts, a hazard's at this time, and slopes."""
        return np.eye(len(self.centred_values))

    def terms_of(self, *features: str) -> list[str]:
        """Return the names of the terms that read all these features."""
        reads = {name: {column for column, _ in term_of(record).reads} for name, record in self.terms.items()}
        return [name for name, columns in reads.items() if columns >= set(features)]

    def with_centred_values(self, values: Floats) -> Self:
        """Return the model with the baseline and intercepts that these `centred_values` give, if it has a baseline."""
        return self

    @property
    def ratio(self) -> str | None:
        """What exp(coefficient) is. A model of counts gives a risk ratio if its outcome is only ever 0 or 1."""
        is_risk = (
            self.loss.outcome.is_count and OFFSET not in self.derived and is_binary(self.target_mean, self.target_sd)
        )
        return "risk ratio" if self.loss.ratio and is_risk else self.loss.ratio

    @property
    def terms_without_reference(self) -> list[str]:
        """In a model of ratios with no intercept, the terms that take its place. Each is a rate or the odds."""
        if self.has_intercept or not self.ratio:
            return []
        for column, reference in self.reference_levels.items():
            if f"{column}={reference}" in self.terms:
                return [name for name, term in self.terms.items() if term.column == column and not term.built]
        return []

    def can_estimate(self, term: str) -> bool:
        """Return False if the term follows from the others, or has no finite coefficient."""
        return not self.standard_errors or self.standard_errors.get(term, 0.0) is not None

    def paper_figures(self) -> dict[str, str]:
        """Return the lines that only this kind of model has in a paper's table."""
        return {}

    def explanations(self) -> list[str]:
        """Return the sentences that only this kind of model has under a paper's table."""
        return []

    def methods(self) -> list[str]:
        """Return the sentences that only this kind of model adds to a paper's methods."""
        return []

    @property
    def held_by(self) -> dict[str, str]:
        """The party that has each term, if a prediction needs several."""
        return {}

    def opening_sentence(self) -> str:
        if self.privacy:
            return f"{counted(len(self.sites), 'site')} fitted a model of {self.target} on about {self.rows_in_words}."
        sites = counted(sum(site.may_have_rows for site in self.sites.values()), "site")
        return f"{sites} fitted a model of {self.target} on {self.rows_in_words}, without pooling them."

    @property
    def rows_in_words(self) -> str:
        return counted(self.rows, "row")

    @property
    def approximations(self) -> list[str]:
        approximate = f"The standard errors are approximate: {APPROXIMATE_ERRORS}."
        return super().approximations + [approximate] * bool(self.approximate_errors)

    def masking_sentence(self) -> str:
        if self.secure:
            return "Secure aggregation was on: of the sums, the server saw only the totals."
        return f"Secure aggregation was off: {self.secure_reason}."

    @property
    def loss(self) -> Loss:
        """At the scale and the extra parameters that were fitted."""
        loss = likelihood_of(self.options).row_loss(**self.extra_parameters)
        return loss.rescaled(self.delta) if self.delta else loss

    @property
    def cleaning(self) -> Cleaning:
        """What its own sites did to their cells."""
        codes = tuple(name for name, column in self.column_schema.items() if column.as_spelled)
        return Cleaning.of(self.options).but(codes=codes or self.options.codes)

    @property
    def has_intercept(self) -> bool:
        return not self.options.no_intercept

    @property
    def columns(self) -> list[str]:
        """The columns that prediction reads."""
        names = [column for record in self.terms.values() for column, _ in term_of(record).reads]
        if OFFSET in self.derived:
            names.append(OFFSET)
        trees = (self.derived.get(name) or column_named(name) for name in dict.fromkeys(names))
        return list(dict.fromkeys(column for tree in trees for column in tree.columns))

    @property
    def non_linearity(self) -> dict[str, JointTest]:
        """For each number that has a spline or a polynomial, the test that its effect is a straight line."""
        terms = {name: term_of(record) for name, record in self.terms.items()}
        curved = {name: [each.curve_of for each in term.factors if each.curve_of] for name, term in terms.items()}
        found = {}
        for feature in dict.fromkeys(each for own in curved.values() for each in own) if self.covariance else ():
            own = {name: terms[name] for name, features in curved.items() if feature in features}
            if (ends := self.features.get(feature)) and all(len(curved[name]) == 1 for name in own):
                found[feature] = linearity_test(self.estimates, own, ends.low, ends.high)
        return {feature: test for feature, test in found.items() if test}

    @property
    def sections(self) -> list[Section]:
        found = [
            JointTests(terms=self.tests) if self.tests else None,
            JointTests(terms=bends, heading="non-linearity", caption=NON_LINEARITY)
            if (bends := self.non_linearity)
            else None,
            ExtraParameters(estimates=self.extra_parameters, errors=self.extra_errors),
            self.glm,
            self.gee,
            self.random_effects,
            MetaAnalysis(terms=self.heterogeneity) if self.heterogeneity else None,
            self.imputation,
            self.privacy,
        ]
        return [section for section in found if section]

    @property
    def test_df(self) -> float:
        """The degrees of freedom of its t tests, unless each has its own. They are infinite for z tests."""
        if self.imputation and self.imputation.df:
            return max(math.floor(min(self.imputation.df.values())), 1)
        if self.inference and self.inference.clusters:
            return self.inference.clusters - 1
        return math.inf if self.inference and self.inference.normal else self.df_resid or 0

    @property
    def values(self) -> dict[str, float]:
        """The intercepts and the coefficients, by name."""
        intercepts = {INTERCEPT: self.intercept} if self.has_intercept else {}
        intercepts |= {site_intercept(site): value for site, value in (self.site_intercepts or {}).items()}
        return intercepts | self.coefficients

    @property
    def estimates(self) -> Estimates:
        """The estimates with their covariance. It raises InputError if the model has no standard errors."""
        if self.covariance is None or self.standard_errors is None:
            raise InputError(f"This model has no standard errors: {self.no_inference_reason}.")
        values = self.values
        return Estimates(
            names=self.covariance.terms,
            values=np.array([values[name] for name in self.covariance.terms]),
            covariance=np.array(self.covariance.matrix),
            df=self.test_df,
            unsure=frozenset(name for name, error in self.standard_errors.items() if error is None),
            freedom=self.inference.freedom if self.inference else None,
        )

    def coefficient_lines(self) -> list[Coefficient]:
        errors = self.standard_errors or {}
        own_df = self.imputation.df if self.imputation else {}
        if self.inference and self.inference.freedom:
            own_df = self.estimates.each_df
        df = self.test_df
        return [
            Coefficient.of(term, value, errors.get(term), own_df.get(term, df)) for term, value in self.values.items()
        ]

    def copies_for(self, sites: Iterable[str]) -> dict[str, bytes]:
        """Return each site's copy, which holds no other site's own figures."""
        shared = self._without_sites_own_figures()
        if not (self.site_intercepts or self.random_effects):
            return dict.fromkeys(sites, shared.to_json())
        return {site: shared._with_the_intercept_of(site).to_json() for site in sites}

    def as_seen_by(self, site: str) -> Self:
        copy = super().as_seen_by(site)
        return copy._with_the_intercept_of(site) if self.site_intercepts or self.random_effects else copy

    def _without_sites_own_figures(self) -> Self:
        changes = {
            "sites": {name: record.only_counts() for name, record in self.sites.items()},
            "notes": [note for note in self.notes if not any(f"'{name}'" in note for name in self.sites)],
            "performance": self.performance and self.performance.pooled_only(),
            "heterogeneity": {
                term: each.model_copy(update={"sites": {}, "without": {}}) for term, each in self.heterogeneity.items()
            },
        }
        return self.model_copy(update=changes)

    def _with_the_intercept_of(self, site: str) -> Self:
        """Return the model with no other site's intercept, since an intercept tells a site's mean."""
        if (random := self.random_effects) and not random.group:
            own = {name: each for name, each in random.sites.items() if name == site}
            return self.model_copy(update={"random_effects": random.model_copy(update={"sites": own})})
        intercepts = self.site_intercepts or {}
        others = {site_intercept(name) for name in intercepts if name != site}
        copy = self.model_copy(
            update={"site_intercepts": {name: intercepts[name] for name in intercepts if name == site}}
        )
        if self.covariance and self.inference and self.standard_errors:
            places = [place for place, name in enumerate(self.covariance.terms) if name not in others]
            kept = np.ix_(places, places)
            copy.covariance = CovarianceMatrix(
                terms=[self.covariance.terms[place] for place in places],
                matrix=np.array(self.covariance.matrix)[kept].tolist(),
            )
            gone = [
                place - len(self.covariance.terms) for place, name in enumerate(self.covariance.terms) if name in others
            ]
            centred = np.delete(np.delete(self.inference.centred_covariance, gone, 0), gone, 1).tolist()
            freedom = self.inference.freedom
            changes = [np.array(each)[kept].tolist() for each in freedom.changes] if freedom else []
            freedom = freedom and freedom.model_copy(update={"changes": changes})
            copy.inference = self.inference.model_copy(update={"centred_covariance": centred, "freedom": freedom})
            copy.standard_errors = {name: error for name, error in self.standard_errors.items() if name not in others}
        return copy
