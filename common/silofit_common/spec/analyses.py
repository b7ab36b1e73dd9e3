"""The kinds of analysis. Each holds only what it reads, in parsed form.

They are plain data. The server has a procedure for each kind, and a site approves one by its meaning.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import ClassVar, Literal

from silofit_common.design.selection import Cleaning, Public
from silofit_common.fields import IdMatching, by_column, recodings
from silofit_common.formula.formula import Formula
from silofit_common.formula.tree import Expr
from silofit_common.formula.variables import Variable
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.likelihoods.loss import Loss
from silofit_common.limits import MAX_SITES, SMALLEST_GROUP
from silofit_common.maths.accounting import cost_of
from silofit_common.names import key
from silofit_common.spec.options import Backend
from silofit_common.spec.strategies import OWN


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Differential privacy for each row."""

    epsilon: float
    delta: float
    public: Public

    @property
    def cost(self) -> float:
        return cost_of(self.epsilon, self.delta)


@dataclass(frozen=True, kw_only=True)
class Propensity:
    """Row weights from an earlier logistic regression of the treatment."""

    source: "ExactRegression"
    estimand: str
    treated: str | None = None  # by default, the event of the source


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """What every kind has: how cells are read, which rows count, and how the sites' sums are gathered."""

    title: ClassVar[str]
    joined: ClassVar[bool] = False  # the parties hold different columns, and are joined by id
    is_companion: bool = False  # it only serves another analysis, and needs no figures of single sites

    cleaning: Cleaning
    categorical: tuple[str, ...]
    id_column: str | None
    where: Expr | None = None
    complete: tuple[Formula, ...] = ()  # a row must be complete for these models too
    noise: Noise | None = None
    propensity: Propensity | None = None

    seed: int
    secure: Literal["auto", "on", "off"] = "auto"
    round_timeout: float
    skip_refusing_sites: bool = False

    @property
    def own_columns(self) -> list[str]:
        """The columns that it names, but for those of the filter and of `complete`. A dot adds more."""
        raise NotImplementedError

    @property
    def own_formulas(self) -> tuple[Formula, ...]:
        return ()

    @property
    def named_columns(self) -> list[str]:
        of_others = [column for formula in self.complete for column in formula.columns]
        return [*self.own_columns, *of_others, *(self.where.columns if self.where else ())]

    @property
    def needs_of_a_row(self) -> tuple[Formula, ...]:
        """Beside `complete`, a row that it uses is complete for these."""
        return ()

    @property
    def anchor(self) -> str:
        """A column that a site must have. It shows that the site has found its table's header."""
        return self.own_columns[0]

    @property
    def reserved_columns(self) -> set[str]:
        """The keys of the columns that a dot does not stand for."""
        return {key(self.id_column or "")}

    @property
    def coded_columns(self) -> list[str]:
        """The columns that are named only to say how they are read."""
        cleaning = self.cleaning
        named = [
            *self.categorical,
            *by_column(cleaning.na),
            *recodings(cleaning.recode),
            *cleaning.keep_case,
            *cleaning.codes,
        ]
        if self.noise:
            named += [*self.noise.public.bounds, *self.noise.public.levels]
        return named

    @property
    def why_each_update(self) -> str | None:
        """Why the server must see each site's own answer, if it must."""
        return None

    @property
    def lacks_source(self) -> bool:
        """Whether it is a transfer that does not yet say which party teaches."""
        return False

    def id_of(self, party: str) -> str | None:
        """Return the column by which this party's rows are joined to the others'."""
        return None

    def picked(self, sites: int) -> int:
        """Return how many of the sites are asked for one sum."""
        return sites

    def sums_every_site(self, sites: int) -> bool:
        return self.picked(sites) == sites

    def fewest_in_a_sum(self, sites: int) -> int:
        return self.picked(sites)

    @property
    def fewest_sites_for_masks(self) -> int | None:
        """The number of sites from which a site relies on its sums being masked. With noise, none does."""
        if self.secure == "off" or self.why_each_update or self.joined or self.noise:
            return None
        return next((count for count in range(1, MAX_SITES + 1) if self.fewest_in_a_sum(count) >= SMALLEST_GROUP), None)


@dataclass(frozen=True, kw_only=True)
class Describe(Analysis):
    title = "A description"
    columns: tuple[str, ...]
    by_column: str | None
    by_site: bool

    @property
    def own_columns(self) -> list[str]:
        return [*self.columns, *filter(None, [self.by_column])]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What is fitted, whichever way it is fitted."""

    formula: Formula
    likelihood: Likelihood
    finds_scale: bool = False  # the loss has a scale, such as Huber's δ, that is to follow the residuals
    intercept: bool = True
    references: tuple[str, ...] = ()  # COLUMN=LEVEL
    event: str | None = None  # a level of the status, or of a yes/no outcome
    censored: tuple[str, ...] | None = None  # levels of the status
    competing: tuple[str, ...] | None = None  # levels of the status, whose hazard gets a model of its own
    row_weights: Expr | None = None
    missing: Literal["drop", "mean", "impute"] = "drop"
    test_fraction: float = 0.0
    site_effects: bool = False
    cluster_column: str | None = None
    correlation: Literal["exchangeable"] | None = None  # of the rows in a cluster, which makes it a GEE

    l1: float = 0.0
    l2: float = 0.0
    folds: int | None = None  # of the cross-validation that chooses the penalty
    scaling: str = "standard"

    @property
    def loss(self) -> Loss:
        return self.likelihood.row_loss()

    @property
    def penalised(self) -> bool:
        return bool(self.l1 or self.l2 or self.folds)

    @property
    def outcome_columns(self) -> list[str]:
        return [column for each in self.formula.outcome_variables for column in each.tree.columns]

    @property
    def random_group(self) -> str | None:
        """The column whose groups have random effects, if those are not the sites."""
        return self.formula.group if self.formula.random and key(self.formula.group) != "site" else None

    @property
    def role_columns(self) -> list[str]:
        """Those that weigh or cluster the rows."""
        return [
            *(self.row_weights.columns if self.row_weights else ()),
            *filter(None, [self.cluster_column, self.random_group]),
        ]


@dataclass(frozen=True, kw_only=True)
class Fitting(Analysis):
    """An analysis that fits a model."""

    model: ModelSpec
    rows_of: tuple[Formula, ...] | None = None  # a companion has its owner's rows, in which these have a value

    @property
    def keeps_causes(self) -> bool:
        """Whether the levels of its status that are not censored stay apart, as competing causes."""
        return self.model.loss.outcome.has_causes

    @property
    def own_columns(self) -> list[str]:
        return [*self.model.formula.columns, *self.model.role_columns]

    @property
    def own_formulas(self) -> tuple[Formula, ...]:
        return (self.model.formula,)

    @property
    def needs_of_a_row(self) -> tuple[Formula, ...]:
        formula = self.model.formula
        return (formula if self.model.missing == "drop" else replace(formula, terms=(), has_dot=False),)

    @property
    def reserved_columns(self) -> set[str]:
        return super().reserved_columns | set(map(key, [*self.model.outcome_columns, *self.model.role_columns]))

    @property
    def coded_columns(self) -> list[str]:
        return [*super().coded_columns, *by_column(self.model.references)]


@dataclass(frozen=True, kw_only=True)
class ExactRegression(Fitting):
    """The answer of the pooled rows, with standard errors."""

    title = "An exact fit"
    errors: str | None = None  # the kind of its standard errors
    checks_dispersion: bool = False  # classical errors give way to robust ones, if those are much larger
    by_site: bool = False
    imputations: int | None = None
    exposure: Variable | None = None
    standardises: bool = False  # it gives the mean outcome at each level of the exposure
    at: float | None = None  # the time for that and for a validation, if the outcome is a time to event
    periods: tuple[float, ...] | None = None  # the times between the periods that each get the exposure's ratio
    univariable: Literal[True] | None = None
    subgroups: tuple[Variable, ...] = ()
    leaves_sites_out: bool = False

    @property
    def own_columns(self) -> list[str]:
        return [*super().own_columns, *(column for each in self.subgroups for column in each.tree.columns)]


@dataclass(frozen=True, kw_only=True)
class Validation(Fitting):
    """How well a model that has been fitted predicts these rows. `model` has that model's formula and family."""

    title = "A validation"
    horizon: float | None = None  # the time at which the risks of a time to event are judged


@dataclass(frozen=True, kw_only=True)
class Balance(Fitting):
    """How the treated differ from the others, with and without the propensity weights. Its outcome is the treatment."""

    title = "A table of balance"


@dataclass(frozen=True, kw_only=True)
class SurvivalCurves(Fitting):
    """Its model has at most one term, which makes the groups."""

    title = "--curves"

    times: tuple[float, ...]

    @property
    def keeps_causes(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Rates(Fitting):
    """Its model has at most one term, which makes the groups."""

    title = "--rates"

    cuts: tuple[float, ...]  # the times between its bands


@dataclass(frozen=True, kw_only=True)
class RegressionByRounds(Fitting):
    """Training by FedAvg or one of its relatives. `Options` explains the fields."""

    title = "Training by rounds"
    strategy: str
    is_stock_mean: bool = False  # the user has named one of Flower's own strategies that only take a mean
    rounds: int
    evaluate_every: int | None
    fraction: float
    availability: float | None
    sampling: Literal["auto", "shuffled", "independent"]
    min_sites: int | None
    target_loss: float | None
    patience: int | None
    random_start: bool

    local_epochs: int
    batch_size: int
    backend: Literal["auto", Backend]
    local: str | None  # SITES_OWN_RULE, if each site trains by a rule of its own
    lr: float | Literal["auto"]
    lr_decay: float | None
    mu: float | Literal["adaptive"]
    server_lr: float | Literal["auto"]
    momentum: float | Literal["auto"]
    aggregate: Literal["mean", "median", "trimmed-mean"]
    trim: float

    @property
    def has_resistant_aggregate(self) -> bool:
        return self.aggregate != "mean"

    @property
    def why_each_update(self) -> str | None:
        if self.strategy == OWN and not self.is_stock_mean and self.secure != "on":
            return "a Flower strategy of your own sees each site's update"
        if self.has_resistant_aggregate:
            return "--aggregate shows the server each site's update, unless it is the mean"
        return None

    def sums_every_site(self, sites: int) -> bool:
        return super().sums_every_site(sites) and (self.availability or 1) == 1

    def picked(self, sites: int) -> int:
        """Return max(floor(C·K), 1), in decimal arithmetic so that 0.29 × 100 is 29."""
        return max(math.floor(Fraction(str(self.fraction)) * sites), 1)

    def quorum(self, sites: int) -> int:
        return self.min_sites or self.picked(sites) // 2 + 1

    def fewest_in_a_sum(self, sites: int) -> int:
        return min(self.picked(sites), self.min_sites or sites)


@dataclass(frozen=True, kw_only=True)
class Joined(Fitting):
    joined = True
    party_ids: tuple[str, ...]  # PARTY=COLUMN
    match_ids: IdMatching

    @property
    def reserved_columns(self) -> set[str]:
        own_ids = (name for names in by_column(self.party_ids).values() for name in names)
        return super().reserved_columns | set(map(key, own_ids))

    def id_of(self, party: str) -> str:
        return by_column(self.party_ids).get(key(party), [str(self.id_column)])[-1]


@dataclass(frozen=True, kw_only=True)
class Vertical(Joined):
    """One model of columns that different parties hold about the same people."""

    title = "--mode vertical"


@dataclass(frozen=True, kw_only=True)
class Transfer(Joined):
    """A model of the learner's columns, taught by the source's through the few people that they share."""

    title = "--mode transfer"
    source: str | None
    features: tuple[str, ...] | None  # a party that has none of these brings all its columns

    @property
    def own_columns(self) -> list[str]:
        return [*super().own_columns, *(self.features or ())]

    @property
    def lacks_source(self) -> bool:
        return not self.source
