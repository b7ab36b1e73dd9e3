"""The options of a job, flat as users write them. The command line, its help and job files come from this."""

import warnings
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from silofit_common.errors import InputError
from silofit_common.fields import (
    Bounds,
    DeclaredLevels,
    IdMatching,
    Label,
    LevelName,
    LevelNames,
    Names,
    Pairs,
    Recodings,
    Texts,
    split_names,
)
from silofit_common.likelihoods import families, plain_losses
from silofit_common.limits import MAX_BANDS, MAX_BASELINE_DF, MAX_EPOCHS, MAX_FOLDS, MAX_IMPUTATIONS
from silofit_common.spec.strategies import EXACT, SITES_OWN_RULE, STRATEGIES

Positive = Annotated[float, Field(gt=0, le=1e300)]
Numbers = Annotated[
    tuple[Positive, ...],
    BeforeValidator(lambda given: [given] if isinstance(given, int | float) else split_names(given)),
]
Cuts = Annotated[
    tuple[Annotated[float, Field(ge=0, le=1e300)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, int | float) else split_names(given)),
]
Backend = Literal["numpy", "numba", "torch"]

LINK_NAMES = ("auto", "identity", "log", "logit", "probit", "inverse")
SMALLEST_EPSILON = 1e-3  # that a user may give. An analysis of a study may get a smaller share


def _option(default: Any, metavar: str | None, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"metavar": metavar}, **bounds)


# Users know the option as `validate`, which is also the name of a method that pydantic has given up.
warnings.filterwarnings("ignore", 'Field name "validate"', UserWarning)


class Options(BaseModel):
    """Each option by itself. `parse_analysis` decides what they mean together."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    target: Label = _option(..., "COLUMN", "The column to predict.", min_length=1)
    features: Names | None = _option(None, "A,B", "The columns to predict from. Default: all that the sites share.")
    formula: str | None = _option(None, "TEXT", "R's syntax, in place of --target and --features: cost ~ age * sex.")
    where: str | None = _option(None, "CONDITION", "Use only the rows that meet this, such as age > 18.")
    weights: Label | None = _option(None, "COLUMN", "Each row's weight, as in R's lm and glm.", min_length=1)
    complete: Texts = _option((), "FORMULA", "Leave out rows with a missing value that this other model needs too.")
    describe: Names | None = _option(None, "A,B", "Describe these columns, instead of fitting a model.", min_length=1)
    by: Label | None = _option(
        None, "site|COLUMN", "Describe each site, or each level of this column, side by side.", min_length=1
    )
    curves: str | None = _option(None, "TEXT", "Survival curves in place of a model: Surv(time, status) ~ arm.")
    times: Numbers = _option((), "A,B", "Times at which --curves gives the survival, such as 365,730.", max_length=20)
    rates: str | None = _option(None, "TEXT", "Incidence rates in place of a model: Surv(time, status) ~ arm.")
    bands: Cuts = _option(
        (),
        "A,B",
        "Cut the follow-up at these times, for --rates, or for a Cox model's --exposure in each period.",
        max_length=MAX_BANDS,
    )
    per: Positive = _option(1.0, "NUMBER", "The time at risk that --rates gives each rate for, such as 1000.")
    standard: str | None = _option(
        None, "FILE", "A standard population for --rates: a table with each band's `from` and `population`."
    )
    event: LevelName | None = _option(
        None, "LEVEL", "The level of a status, or of a yes/no outcome, that is the event.", min_length=1
    )
    censored: LevelNames | None = _option(
        None, "A,B", 'The levels of a status that mean censored. "" says that there are none.', max_length=40
    )
    competing: LevelNames | None = _option(
        None,
        "A,B",
        "The levels of a status that rule the event out. --family flexible then gives cumulative incidence.",
        min_length=1,
        max_length=40,
    )
    categorical: Names = _option((), "A,B", "Treat these as categories too, besides the text columns.")
    reference: Pairs = _option((), "COLUMN=LEVEL", "A category's reference level. Default: its first.")
    na: Pairs = _option((), "COLUMN=VALUE", "A code that means missing in that column, such as chol=0.")
    recode: Recodings = _option((), "COLUMN:OLD=NEW", "Merge or rename levels. An empty NEW means missing.")
    keep_case: Names = _option((), "A,B", "Categories in which letter case counts, as with the genotypes Aa and aa.")
    codes: Names = _option((), "A,B", "Categories in which a number's spelling counts, as with the codes 0389 and 389.")
    missing: Literal["drop", "mean", "impute"] = _option(
        "drop", None, "Drop incomplete rows, fill in the pooled mean, or impute by chained equations."
    )
    imputations: int = _option(20, "M", "How many times --missing impute fills in the gaps.", ge=2, le=MAX_IMPUTATIONS)
    no_intercept: bool = _option(False, None, "Fit through the origin. Nothing is centred.")
    scaling: Literal["standard", "minmax", "minmax-symmetric", "robust", "none"] = _option(
        "standard", None, "How the features are scaled, alike at every site. Penalties act on the scaled features."
    )
    loss: str = _option("mse", "|".join(plain_losses()), "What to minimise.")
    delta: Positive | Literal["auto"] = _option(
        "auto",
        "NUMBER|auto",
        "The residual at which Huber's loss turns from squared to absolute, in the target's units.",
    )
    quantile: float = _option(0.5, "SHARE", "The quantile that --loss quantile fits.", ge=0.01, le=0.99)
    family: str = _option(
        "gaussian",
        "|".join(families()),
        "Gaussian is for a number, binomial for yes or no, gamma for an amount, tweedie for one that may be 0, "
        "ordinal for ordered levels, multinomial for other classes, cox and flexible for a time to event, fine-gray "
        "for one with competing causes, and the others for a count. With Surv(), the default is cox.",
    )
    power: float | None = _option(None, "P", "The variance of --family tweedie is the mean to this power.", gt=1, lt=2)
    baseline_df: int = _option(
        4, "N", "How freely the baseline hazard of --family flexible bends. 1 is Weibull's.", ge=1, le=MAX_BASELINE_DF
    )
    link: str = _option(
        "auto", "|".join(LINK_NAMES), "How the mean follows from the terms. With auto, R's default for the family."
    )
    l1: float = _option(0.0, "NUMBER", "The lasso penalty.", ge=0)
    l2: float = _option(0.0, "NUMBER", "The ridge penalty. With --l1 it makes the elastic net.", ge=0)
    strategy: str = _option(
        "fedavg",
        "|".join([*STRATEGIES, EXACT, "FILE.py:NAME"]),
        "How to fit. With exact, you get the pooled answer and its standard errors. That is the default for a formula "
        "or a study, unless you give an option of training by rounds. The others train by rounds.",
    )
    rounds: int = _option(100, "T", "Training rounds.", ge=1)
    target_loss: float | None = _option(None, "NUMBER", "Stop once the loss is this low.", ge=0)
    patience: int | None = _option(None, "ROUNDS", "Stop after this many rounds without a lower loss.", ge=1)
    evaluate_every: int | None = _option(
        None, "N", "Ask all the sites for the loss every N rounds, and at the end. Default: once in a cycle.", ge=1
    )
    fraction: float = _option(1.0, "C", "The share of the sites that trains in each round. 0 is one site.", ge=0, le=1)
    availability: float | None = _option(
        None, "SHARE", "Simulate sites that come and go: the chance that a site is there in a round.", gt=0, le=1
    )
    sampling: Literal["auto", "shuffled", "independent"] = _option(
        "auto",
        None,
        "With shuffled, every site trains once before any trains twice. Auto means shuffled, unless you set --lr.",
    )
    local_epochs: int = _option(5, "E", "Passes over a site's rows in each round.", ge=1, le=MAX_EPOCHS)
    batch_size: int = _option(32, "B", "Rows in a mini-batch. 0 is all the site's rows.", ge=0, le=10**12)
    local: str | None = _option(
        None,
        "FILE.py:NAME|sites",
        "A local training rule of your own. A server takes only `sites`: each then has its own, from `client --local`.",
        min_length=1,
    )
    lr: Positive | Literal["auto"] = _option(
        "auto", "NUMBER|auto", "The step size. With auto, it is chosen from the data. A number is used as it is."
    )
    lr_decay: float | None = _option(None, "D", "Divide the step by 1 + D × (rounds done).", ge=0, le=1e6)
    mu: Annotated[float, Field(ge=0)] | Literal["adaptive"] = _option(
        0.1, "NUMBER|adaptive", "How strongly FedProx holds a site to the shared model."
    )
    server_lr: Positive | Literal["auto"] = _option(
        "auto", "NUMBER|auto", "The server's step, for fedavgm, fedadam, fedyogi and scaffold."
    )
    momentum: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = _option(
        "auto", "NUMBER|auto", "The server's momentum, for fedavgm, fedadam and fedyogi."
    )
    aggregate: Literal["mean", "median", "trimmed-mean"] = _option(
        "mean", None, "How updates combine. The last two resist a bad site, but show the server each site's update."
    )
    trim: float = _option(0.2, "SHARE", "The share of the sites that a trimmed mean cuts at each end.", gt=0, lt=0.5)
    init: str | None = _option(None, "FILE|random", "Start from a model.json, from a fit to a table, or at random.")
    test_fraction: float = _option(0.0, "SHARE", "The share of its rows that each site holds out.", ge=0, lt=1)
    seed: int = _option(0, "N", "The same seed gives the same random choices.", ge=0, lt=2**63)
    backend: Literal["auto", Backend] = _option(
        "auto", None, "The library with which a site trains. A site may choose another."
    )
    round_timeout: float = _option(600.0, "SECONDS", "How long to wait for a site's answer.", gt=0, le=10**6)
    min_sites: int | None = _option(
        None, "N", "A round waits for this many sites. Default: over half of those picked.", ge=1
    )
    skip_refusing_sites: bool = _option(False, None, "Go on without the sites whose policy refuses the job.")
    secure: Literal["auto", "on", "off"] = _option("auto", None, "Mask the sums, so that the server sees only totals.")
    epsilon: float | None = _option(None, "E", "Add noise for (ε, δ)-differential privacy of each row.", gt=0, le=100)
    dp_delta: float = _option(1e-6, "D", "The chance δ that the guarantee of --epsilon fails.", ge=1e-15, le=0.01)
    bounds: Bounds = _option(
        (), "COLUMN=LOW:HIGH", "The public range of a number or a date, for --epsilon. Values are clipped to it."
    )
    levels: DeclaredLevels = _option((), "COLUMN=A,B,C", "A category's public levels, for --epsilon.")
    errors: Literal["auto", "classical", "hc1", "hc3"] = _option(
        "auto",
        None,
        "An exact fit's standard errors. hc1 and hc3 are robust. auto is classical, or hc1 under sampling weights.",
    )
    cluster: Label | None = _option(
        None, "site|COLUMN", "Cluster an exact fit's standard errors by site, or by a column.", min_length=1
    )
    correlation: Literal["independence", "exchangeable"] = _option(
        "independence", None, "With exchangeable, the fit is by GEE, with one correlation within each --cluster."
    )
    univariable: bool = _option(False, None, "Also fit each term alone, for a column beside the adjusted one.")
    site_effects: bool = _option(False, None, "Give each site its own intercept in an exact fit.")
    by_site: bool = _option(False, None, "Also fit each site alone, and pool those fits by meta-analysis.")
    exposure: Label | None = _option(
        None, "COLUMN", "Give the mean or risk if everybody had each level of this, and their difference.", min_length=1
    )
    at: Positive | None = _option(
        None, "TIME", "For a time to event: when --exposure gives the risks, or a validation judges them."
    )
    subgroups: Names = _option(
        (), "A,B", "Give the exposure's effect at each level of these, such as sex,I(age > 65).", max_length=20
    )
    propensity: Label | None = _option(
        None, "NAME", "In a study, weigh the rows by the propensity of this earlier logistic analysis.", min_length=1
    )
    estimand: Literal["ate", "att", "overlap", "matching"] = _option(
        "ate",
        None,
        "Whom the propensity weights stand for: everybody, the treated, those who might have had either, or those "
        "whom matching in pairs would keep.",
    )
    treated: LevelName | None = _option(None, "LEVEL", "The treated level, under propensity weights.", min_length=1)
    propensity_model: str | None = None  # the options of that analysis, as JSON
    validate: str | None = _option(  # type: ignore[assignment]
        None, "NAME|FILE", "Measure how well a model.json, or an earlier analysis, predicts these rows.", min_length=1
    )
    leave_site_out: bool = _option(False, None, "Also fit without each site in turn, and validate on that site.")
    cv: int | None = _option(None, "FOLDS", "Choose an exact fit's penalty by cross-validation.", ge=2, le=MAX_FOLDS)
    mode: Literal["horizontal", "vertical", "transfer"] = _option(
        "horizontal",
        None,
        "What the sites have in common: columns (horizontal), people (vertical), or only a few people (transfer).",
    )
    id_column: Label | None = _option(None, "COLUMN", "The column that identifies a person. It is never a feature.")
    party_id: Pairs = _option((), "PARTY=COLUMN", "A party whose id column has another name.")
    match_ids: IdMatching = _option(
        "strict", None, "With loose, ids match in any letter case, and as numbers, so that 007 is 7.0."
    )
    source: str | None = _option(None, "NAME", "In a transfer, the site that has the labels.")

    @property
    def asks_by_site(self) -> bool:
        return bool(self.by_site or self.leave_site_out or self.validate) or (self.by or "").lower() == "site"

    @property
    def without_a_model(self) -> Literal["describe", "curves", "rates"] | None:
        """The option that asks for something in place of a model, if any."""
        return "describe" if self.describe else "curves" if self.curves else "rates" if self.rates else None

    def in_words(self) -> dict[str, str]:
        """Return the options that are not at their defaults, for the sites. They get no path on the server."""
        given = self.model_dump(mode="json", exclude_defaults=True, include=set(WRITTEN))
        if self.validate:
            given["validate"] = PurePath(self.validate).name
        if self.init not in (None, "random"):
            given["init"] = "a file"
        if self.local:
            given["local"] = SITES_OWN_RULE
        return {
            name: ", ".join(map(str, value)) if isinstance(value, list) else str(value) for name, value in given.items()
        }


# Those that users write. The others are filled in from the rest of a study.
WRITTEN = {name: field for name, field in Options.model_fields.items() if field.description}


def check_no_rule_is_named(options: Options) -> None:
    """Refuse a job for real sites that names their code."""
    if options.local not in (None, SITES_OWN_RULE):
        raise InputError(
            "A server cannot send a local rule. Start each site with `silofit client --local FILE.py:NAME`, and give "
            f"the job --local {SITES_OWN_RULE}."
        )


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


OF_PROPENSITY = ("propensity", "estimand", "treated", "propensity_model")
# The options that a description reads.
DESCRIBING = (
    "describe", "by", "where", "complete", "categorical", "na", "recode", "keep_case", "codes", "id_column", "secure",
    "seed", "round_timeout", "skip_refusing_sites", "epsilon", "dp_delta", "bounds", "levels", *OF_PROPENSITY,
)  # fmt: skip
# Those that survival curves read.
OF_CURVES = (
    "curves", "times", "event", "censored", "where", "complete", "categorical", "reference", "na", "recode",
    "keep_case", "codes", "id_column", "secure", "seed", "round_timeout", "skip_refusing_sites", "epsilon",
    *OF_PROPENSITY,
)  # fmt: skip
# Those that rates read.
OF_RATES = (
    "rates", "bands", "per", "standard", "event", "censored", "where", "complete", "categorical", "reference", "na",
    "recode", "keep_case", "codes", "id_column", "secure", "seed", "round_timeout", "skip_refusing_sites", "epsilon",
)  # fmt: skip
# Those that a validation reads, beside those that it takes from its model.
OF_VALIDATION = (
    "validate", "at", "where", "complete", "na", "recode", "id_column", "secure", "seed", "round_timeout",
    "skip_refusing_sites", "epsilon",
)  # fmt: skip
