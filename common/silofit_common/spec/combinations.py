"""What cannot be combined, and why. The messages and the table of `silofit.cli.reference` both come from `CLASHES`.

A trait of a model asks what its likelihood can do, and not what it is called, so a new model needs no line here.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from silofit_common.errors import InputError
from silofit_common.formula.formula import Formula, parse_formula
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.likelihoods.loss import Loss
from silofit_common.names import joined_by_and, key
from silofit_common.spec.models import likelihood_of
from silofit_common.spec.options import Options, flag
from silofit_common.spec.strategies import EXACT, strategy_named

Kind = Literal["describe", "curves", "rates", "validate", "vertical", "transfer", "exact", "rounds"]


@dataclass(frozen=True)
class Choices:
    """A job's options, with what follows from them at once."""

    options: Options

    @cached_property
    def kind(self) -> Kind:
        options = self.options
        if options.without_a_model or options.validate:
            return options.without_a_model or "validate"
        if options.mode != "horizontal":
            return options.mode
        return "exact" if options.strategy == EXACT else "rounds"

    @cached_property
    def formula(self) -> Formula:
        return parse_formula(self.options.formula or "y ~ 1")

    @cached_property
    def likelihood(self) -> Likelihood:
        return likelihood_of(self.options)

    @cached_property
    def loss(self) -> Loss:
        return self.likelihood.row_loss()

    @property
    def model_flag(self) -> str:
        """The option that chose the model."""
        options = self.options
        if options.family != "gaussian":
            return f"--family {options.family}"
        return f"--link {options.link}" if self.loss.is_a_likelihood else f"--loss {options.loss}"


class Trait(NamedTuple):
    words: str
    holds: Callable[[Choices], object]
    is_of_the_model: bool = False  # so a message names the model in place of the words


class Clash(NamedTuple):
    """None of `these` goes with any of `those`."""

    these: list[Trait]
    those: list[Trait]
    reason: str


def _options(*names: str) -> list[Trait]:
    def trait(name: str) -> Trait:
        return Trait(flag(name), lambda job: getattr(job.options, name) != Options.model_fields[name].default)

    return list(map(trait, names))


def _value(name: str, value: str) -> Trait:
    return Trait(f"{flag(name)} {value}", lambda job: getattr(job.options, name) == value)


def _robust(errors: str) -> Trait:
    """Return the trait of these errors. Beside --cluster, they are only passed over."""
    return Trait(f"--errors {errors}", lambda job: job.options.errors == errors and not job.options.cluster)


def _model(words: str, holds: Callable[[Choices], object]) -> Trait:
    return Trait(words, holds, is_of_the_model=True)


def _by_rounds(words: str, holds: Callable[[Options], object]) -> Trait:
    return Trait(words, lambda job: job.kind == "rounds" and holds(job.options))


# Ways of fitting
AT_ONCE = Trait("--strategy exact", lambda job: job.kind == "exact")
VERTICAL = Trait("--mode vertical", lambda job: job.kind == "vertical")
TRANSFER = Trait("--mode transfer", lambda job: job.kind == "transfer")
ROUNDS = _by_rounds("training by rounds", lambda options: True)
PLAIN_SUMS = _by_rounds("FedSVRG or SCAFFOLD", lambda options: strategy_named(options.strategy).needs_plain_sums)
NOT_FOR_NOISE = _by_rounds(
    "a strategy other than exact, fedavg, fedsgd, and fedprox with a fixed --mu",
    lambda options: not strategy_named(options.strategy).takes_noise or options.mu == "adaptive",
)
NOISY_AT_ONCE = Trait("--epsilon with --strategy exact", lambda job: job.kind == "exact" and job.options.epsilon)

# Models
NOT_SQUARED = _model("any model but squared error", lambda job: not job.loss.quadratic)
LIKELIHOOD = _model("a family or a link", lambda job: job.loss.is_a_likelihood)
NOT_BY_ROW = _model("negative binomial, ordinal and survival models", lambda job: job.likelihood.needs_exact_fit)
BASELINE = _model("ordinal and survival models", lambda job: job.likelihood.has_baseline)
COX = _model("a Cox model", lambda job: job.likelihood.compares_within_sites)
NOT_COX = _model("any model but Cox's", lambda job: not job.likelihood.compares_within_sites)
FINE_GRAY = _model("a Fine-Gray model", lambda job: job.loss.outcome.has_causes)
NOT_BY_GEE = _model(
    "any model but squared error and the families with one set of coefficients",
    lambda job: job.likelihood.needs_exact_fit or not (job.loss.quadratic or job.loss.family),
)
ORDINAL = _model("an ordinal model", lambda job: job.loss.outcome.is_ordered)
CLASSES = _model("a multinomial model", lambda job: job.loss.outcome.is_unordered)
NOT_BINOMIAL = _model("any family but binomial", lambda job: not job.loss.outcome.is_yes_or_no)
RESISTANT = _model("the Huber, MAE and quantile losses", lambda job: job.loss.covariance != "classical")
UNCLUSTERED = _model("the Huber and MAE losses", lambda job: not job.loss.takes_clusters)
NO_ERRORS = _model("the MAE loss", lambda job: not job.loss.covariance)
BANDWIDTH = _model("a quantile", lambda job: job.loss.scale is not None and "delta" not in job.loss.options)
NOT_MIXED = _model("any model but a linear, logistic or Poisson one", lambda job: not job.loss.takes_random_effects)
NO_MEAN = _model(
    "ordinal models and the Huber and quantile losses",
    lambda job: not (job.loss.quadratic or job.loss.family or job.loss.outcome.is_timed),
)

# Parts of a formula
RANDOM = Trait("random effects", lambda job: job.formula.random and job.kind != "validate")
RANDOM_SITES = Trait("(1 | site)", lambda job: RANDOM.holds(job) and key(job.formula.group) == "site")
RANDOM_GROUPS = Trait("random effects by a column", lambda job: RANDOM.holds(job) and not RANDOM_SITES.holds(job))
RANDOM_FAMILY = Trait("random effects in a family", lambda job: RANDOM.holds(job) and not job.loss.quadratic)
TRIALS = Trait("cbind(hits, misses)", lambda job: job.formula.trials)
OFFSET = Trait("an offset", lambda job: job.formula.offset)
STRATA = Trait("strata()", lambda job: job.formula.has_site_strata or job.formula.strata)
SCALED_OUTCOME = Trait("a scaled outcome", lambda job: job.formula.response.scale)
STARTS = Trait("Surv(start, stop, status)", lambda job: len(job.formula.times) > 1)
LATE_CURVES = Trait(
    "--curves with late entry", lambda job: job.options.curves and len(parse_formula(job.options.curves).times) > 1
)

# Options
PENALTY = _options("l1", "l2", "cv")
BY_RANK = [_value("aggregate", "median"), _value("aggregate", "trimmed-mean")]
IMPUTE = _value("missing", "impute")
BY_SITE = Trait("--by site", lambda job: key(job.options.by or "") == "site")
ROBUST = [_robust("hc1"), _robust("hc3")]
ERRORS = [*ROBUST, *_options("cluster")]
MEANS = Trait(
    "the means or risks of --exposure",
    lambda job: job.options.exposure and (job.options.at or not (job.options.subgroups or job.options.bands)),
)
GEE = _value("correlation", "exchangeable")
PERIODS = Trait("--bands in a model", lambda job: job.options.bands and not job.options.rates)
VALIDATION_AT = Trait(
    "a validation --at a time",
    lambda job: job.options.at and (job.options.validate or (job.options.leave_site_out and not job.options.exposure)),
)
HELD_OUT_RISKS = Trait("--at with --test-fraction", lambda job: job.options.at and job.options.test_fraction)
OF_AN_EXACT_FIT = [
    RANDOM,
    IMPUTE,
    *ERRORS,
    *_options("site_effects", "by_site", "exposure", "propensity", "leave_site_out", "univariable"),
    GEE,
]

# fmt: off
CLASHES = [
    # Noise
    Clash(_options("epsilon"),
          [*_options("missing", "weights", "test_fraction", "cv", "mode", "aggregate", "target_loss", "patience",
                     "init", "scaling", "complete", "keep_case", "exposure", "propensity", "validate", "curves",
                     "rates", "univariable"),
           *ERRORS, TRIALS],
          "that would need figures without noise"),
    Clash(_options("epsilon"), [*_options("site_effects", "by_site", "leave_site_out"), BY_SITE, RANDOM],
          "there are no figures by site under noise"),
    Clash(_options("epsilon"), [NOT_BY_ROW],
          "noise hides a loss of one row, and this model has parameters or a baseline beside that"),
    Clash(_options("epsilon"), [NOT_FOR_NOISE], "only those have a bound on what one row adds"),
    Clash([NOISY_AT_ONCE], [NOT_SQUARED], "a noisy Gram matrix fits squared error. Give --strategy fedavg"),

    # Training by rounds
    Clash([ROUNDS], [NOT_BY_ROW, *_options("cv"), *OF_AN_EXACT_FIT],
          "the rounds only approach the coefficients of one loss, and this needs --strategy exact"),
    Clash(BY_RANK, [AT_ONCE, VERTICAL, TRANSFER, PLAIN_SUMS],
          "that rests on plain sums over all the sites"),
    Clash(BY_RANK, [_value("secure", "on")], "the server must see each site's update"),
    Clash(_options("local"), [PLAIN_SUMS], "those strategies have a local rule of their own"),
    Clash(_options("epsilon"), _options("local", "availability", "evaluate_every"),
          "noisy rounds have a fixed rule and a fixed plan of who is asked, and measure no loss"),

    # Parties that are joined by id
    Clash([VERTICAL, TRANSFER], [NOT_SQUARED, *_options("weights")],
          "a fit would need each row's residual or weight, and sharing those would show one party's values to another. "
          'For a yes/no outcome, fit a formula such as I(y == "yes") ~ x by least squares'),
    Clash([VERTICAL, TRANSFER], [OFFSET],
          "an offset may be another party's. Subtract it from the outcome, as in I(y - x)"),
    Clash([VERTICAL, TRANSFER], OF_AN_EXACT_FIT, "that is for sites that each hold all the columns of their rows"),
    Clash([TRANSFER], _options("formula"), "the source and the learner each have a model. Use --target and --features"),
    Clash([TRANSFER], [*PENALTY, *_options("test_fraction", "no_intercept")],
          "it always has an intercept, and chooses its own penalty by cross-validation"),

    # Models
    Clash([TRIALS], [NOT_BINOMIAL], "it counts the successes of trials, which needs --family binomial"),
    Clash([SCALED_OUTCOME], [LIKELIHOOD], "a family's outcome must keep its own values"),
    Clash([STRATA], [NOT_COX], "only --family cox and fine-gray have more than one baseline. Make it a term"),
    Clash([CLASSES],
          [*ERRORS, IMPUTE, OFFSET, *_options("cv", "epsilon", "site_effects", "by_site", "leave_site_out", "validate",
                                              "exposure", "propensity", "univariable")],
          "that is for one linear predictor. Fit each class against the reference, with --where and --family binomial"),
    Clash([BANDWIDTH], _options("delta"), "--delta is Huber's, and this loss chooses its own bandwidth"),
    Clash([BASELINE], _options("no_intercept"), "the baseline takes the intercept's place"),
    Clash([COX], _options("site_effects"),
          "each site has its own baseline already. To compare the sites, give --family flexible"),
    Clash(_options("site_effects"), _options("no_intercept"), "it gives each site an intercept"),

    # Competing causes
    Clash([FINE_GRAY], [STARTS, IMPUTE, *_options("cv", "test_fraction", "by_site", "leave_site_out", "validate")],
          "its weights need each person's whole follow-up in one row, and all of a site's rows. A Cox model of the "
          "cause's own hazard takes that"),
    Clash([FINE_GRAY], [_value("errors", "classical")], "its weights are estimated, so it needs robust errors"),
    Clash(_options("competing"),
          [STARTS, IMPUTE, *ERRORS, *PENALTY,
           *_options("weights", "propensity", "site_effects", "test_fraction", "leave_site_out")],
          "the models of the two causes must be independent, and plain fits of the same people"),

    # Repeated measures
    Clash([GEE], [NOT_BY_GEE, TRIALS], "GEE needs a mean and a variance for each row"),
    Clash([GEE], [IMPUTE, *_options("weights", "propensity", "test_fraction", "by_site", "leave_site_out")],
          "GEE fits whole clusters, whose rows count alike. Leave out --correlation, for clustered errors"),

    # Standard errors
    Clash(PENALTY, [*ERRORS, IMPUTE, *_options("exposure", "by_site", "propensity", "univariable")],
          "that needs standard errors, and a penalty biases the coefficients, so they have none"),
    Clash([NO_ERRORS], [IMPUTE, *_options("exposure")], "that needs standard errors, and this loss has none"),
    Clash([RESISTANT], [*ROBUST, *_options("propensity")], "robust errors are for the mse loss and the families"),
    Clash([UNCLUSTERED], _options("cluster"), "clustered errors are for the mse loss, the families and quantiles"),
    Clash([_value("errors", "hc3")], _options("cluster"), "clustered errors have their own small-sample factor"),
    Clash([_value("errors", "hc3")], [BASELINE], "beside a baseline, a row has no single leverage. Give --errors hc1"),

    # Random effects
    Clash([RANDOM], [NOT_MIXED, *PENALTY, *_options("no_intercept")],
          "random effects are fitted in a linear, logistic or Poisson model, with an intercept and no penalty"),
    Clash([RANDOM], [*ERRORS, *_options("propensity")],
          "a mixed model has no robust errors. For those, give --cluster and no random effects"),
    Clash([RANDOM_SITES], _options("site_effects"), "a site's effect is random or fixed"),
    Clash([RANDOM_GROUPS], _options("test_fraction"), "that would split the rows of one group"),

    # Fits of single sites
    Clash(_options("by_site", "leave_site_out"), [RANDOM, *_options("site_effects")],
          "a site's own effect cannot be told from that site alone, or from the others alone"),
    Clash(_options("by_site", "leave_site_out"), [RESISTANT], "those fits are for the mse loss and the families"),
    Clash([*_options("by_site"), BY_SITE], _options("propensity"),
          "the weights balance the pooled rows, and no one site's"),
    Clash([IMPUTE], [RANDOM, *_options("by_site", "leave_site_out", "test_fraction")],
          "it has one model for all the rows. It does go with --site-effects"),

    # Validation
    Clash(_options("validate", "leave_site_out"), [ORDINAL, TRIALS],
          "its figures are for a number, a count, one yes or no, or a time to event"),
    Clash([VALIDATION_AT], [STARTS], "a risk runs from time 0, for a person with one row"),
    Clash(_options("leave_site_out"), _options("weights", "propensity"), "its figures count every row alike"),
    Clash(_options("leave_site_out"), _options("test_fraction"), "it holds out whole sites"),
    Clash(_options("leave_site_out"), _options("cv"),
          "the penalty would be chosen with the site that is left out. Give it with --l1 or --l2"),

    # Effects of an exposure
    Clash(_options("propensity"), [TRIALS, *_options("weights")], "a row has only one weight"),
    Clash(_options("propensity"), [_value("errors", "classical")],
          "such weights count neither people nor precision, so they need robust errors"),
    Clash(_options("propensity"), _options("test_fraction"), "the weights balance all the rows, and no share of them"),
    Clash(_options("propensity"), [LATE_CURVES],
          "the bands would need to know whose each row is. A Cox model takes both"),
    Clash([MEANS], [FINE_GRAY],
          'each site keeps its baseline. For cumulative incidence, give --family flexible and --competing "LEVEL"'),
    Clash([MEANS], [COX], "a Cox model gives no absolute risks. Give --family flexible and --at TIME"),
    Clash([PERIODS], [NOT_COX, FINE_GRAY, IMPUTE], "a ratio for each period is for a Cox model of complete rows"),
    Clash(_options("univariable"), [IMPUTE], "each term alone would be imputed from too little. Drop incomplete rows"),
    Clash([MEANS], [NO_MEAN], "that model does not predict a mean. It can give --subgroups"),
    Clash([MEANS], [RANDOM_FAMILY], "they cannot average over the random effects. Use --site-effects or --cluster"),
    Clash([HELD_OUT_RISKS], [STARTS], "a risk is for each person's first row, which may be held out"),
]
# fmt: on


def check_combination(job: Choices) -> None:
    """Raise InputError for the first clash that the job has."""
    for these, those, reason in CLASHES:
        if (first := _named(job, these)) and (second := _named(job, those)):
            raise InputError(f"{first[0].upper()}{first[1:]} cannot go with {second}: {reason}.")


def could_have(job: Choices, trait: Trait) -> bool:
    return not any(_named(job, clash.those) for clash in CLASHES if trait in clash.these)


def _named(job: Choices, traits: Iterable[Trait]) -> str:
    """Return the names of those traits that the job has."""
    names = [job.model_flag if each.is_of_the_model else each.words for each in traits if each.holds(job)]
    return joined_by_and(names) if names else ""
