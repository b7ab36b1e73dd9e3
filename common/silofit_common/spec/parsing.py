"""From flat options to a typed analysis. There is a function for each kind, which takes the options that it reads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from silofit_common.design.bands import cuts_among
from silofit_common.design.selection import Cleaning
from silofit_common.errors import InputError
from silofit_common.formula.expressions import parse_condition
from silofit_common.formula.formula import formula_text, parse_formula
from silofit_common.formula.tree import Expr, applied, column_named
from silofit_common.likelihoods.cox import Cox
from silofit_common.names import key
from silofit_common.spec.analyses import (
    Analysis,
    Describe,
    ExactRegression,
    ModelSpec,
    Propensity,
    Rates,
    RegressionByRounds,
    SurvivalCurves,
    Transfer,
    Validation,
    Vertical,
)
from silofit_common.spec.combinations import Choices, Kind, check_combination
from silofit_common.spec.exposure import read_exposure
from silofit_common.spec.models import (
    check_formula_is_public,
    check_random_terms,
    check_terms_are_known_at_entry,
    read_model,
    read_noise,
    with_competing_causes,
)
from silofit_common.spec.options import DESCRIBING, OF_CURVES, OF_RATES, Options
from silofit_common.spec.reading import OptionReader
from silofit_common.spec.standard import check_standard_fits, population_in
from silofit_common.spec.strategies import EXACT, OWN, SITES_OWN_RULE, STRATEGIES, is_own, is_stock_mean, strategy_named

_OF_THE_ROUNDS = (
    "rounds", "target_loss", "patience", "fraction", "lr", "lr_decay", "init", "min_sites", "sampling", "aggregate",
    "trim", "evaluate_every", "availability",
)  # fmt: skip
_OF_THE_STRATEGIES = tuple(dict.fromkeys(option for each in STRATEGIES.values() for option in each.options))
OF_TRAINING_BY_ROUNDS = (*_OF_THE_ROUNDS, *_OF_THE_STRATEGIES)
# What our strategies do with these, a Flower strategy does in its own way or not at all.
OF_OUR_STRATEGIES = ("server_lr", "momentum", "aggregate", "trim")


def parse_analysis(reader: OptionReader) -> Analysis:
    choices = Choices(reader.options)
    check_combination(choices)
    if choices.kind not in ("describe", "curves", "rates", "validate"):
        reader.take("mode")
    analysis = _PARSERS[choices.kind](reader)
    reader.refuse_the_rest(analysis.title)
    return analysis


def _of_every_kind(reader: OptionReader) -> dict[str, Any]:
    return {
        "cleaning": Cleaning(**reader.take_all("na", "recode", "keep_case", "codes")),
        "noise": read_noise(reader),
        **reader.take_all("categorical", "id_column", "seed", "secure", "round_timeout", "skip_refusing_sites"),
    }


def _where(reader: OptionReader) -> Expr | None:
    text = reader.take("where")
    return None if text is None else parse_condition(text)


def _of_horizontal_kinds(reader: OptionReader) -> dict[str, Any]:
    complete = tuple(map(parse_formula, reader.take("complete")))
    return _of_every_kind(reader) | {"where": _where(reader), "complete": complete}


def _site_or_column(reader: OptionReader, option: str) -> tuple[bool, str | None]:
    """Return whether the option names the sites, and otherwise the column that it names."""
    name = reader.take(option)
    return (True, None) if key(name or "") == "site" else (False, name)


def _description(reader: OptionReader) -> Describe:
    columns = reader.take("describe")
    by_site, column = _site_or_column(reader, "by")
    analysis = Describe(
        columns=columns,
        by_site=by_site,
        by_column=column,
        propensity=_propensity(reader),
        **_of_horizontal_kinds(reader),
    )
    reader.take("strategy")  # a study's default, which its descriptions need not undo
    if reader.options.target == columns[0]:
        reader.take("target")
    of_models = [name for name in reader.unused if name not in DESCRIBING]
    reader.refuse(of_models, "A description fits no model, so it takes no {flags}.")
    if len(set(map(key, columns))) < len(columns):
        raise InputError("--describe names a column twice.")
    return analysis


def _time_to_event_by_group(reader: OptionReader, option: str, reads: tuple[str, ...]) -> ModelSpec:
    """Return the outcome and the groups of curves or of rates. `reads` are the options that may go with them."""
    reader.take("strategy")  # a study's default, which these need not undo
    reader.take("target")
    reader.refuse([name for name in reader.unused if name not in reads], f"--{option} takes no {{flags}}.")
    formula = parse_formula(reader.take(option))
    is_plain = not (formula.has_dot or formula.random or formula.offset) and formula.intercept
    groups = formula.variables
    if not (formula.times and is_plain) or len(groups) > 1 or any(each.shape or each.scale for each in groups):
        raise InputError(
            f"--{option} takes Surv(time, status) ~ 1, or one category after the ~, such as arm or I(age > 65)."
        )
    check_terms_are_known_at_entry(formula, groups)
    status = reader.take_all("event", "censored")
    return ModelSpec(formula=formula, likelihood=Cox(), references=reader.take("reference"), **status)


def _curves(reader: OptionReader) -> SurvivalCurves:
    model = _time_to_event_by_group(reader, "curves", OF_CURVES)
    times = tuple(sorted(set(reader.take("times"))))
    return SurvivalCurves(model=model, times=times, propensity=_propensity(reader), **_of_horizontal_kinds(reader))


def _rates(reader: OptionReader) -> Rates:
    model = _time_to_event_by_group(reader, "rates", OF_RATES)
    if model.formula.strata or model.formula.has_site_strata:
        raise InputError("--rates takes no strata(). For the rates in one stratum, give --where.")
    reader.take("per")
    cuts = cuts_among(reader.take("bands"))
    if standard := reader.take("standard"):
        population = population_in(standard)
        cuts = cuts or cuts_among(population)
        check_standard_fits(population, cuts)
    return Rates(model=model, cuts=cuts, **_of_horizontal_kinds(reader))


def _propensity(reader: OptionReader) -> Propensity | None:
    """Return the weights' source. It is None without --propensity, and until the study has filled in that analysis."""
    name = reader.take("propensity")
    if name is None:
        return None
    estimand, treated, text = reader.take_all("estimand", "treated", "propensity_model").values()
    if text is None:
        return None
    try:
        options = Options.model_validate_json(text)
    except ValidationError:
        raise InputError("The options of the propensity model are malformed.") from None
    is_logistic = options.family == "binomial" and options.link in ("auto", "logit")
    if not is_logistic or options.strategy != EXACT or options.propensity or options.validate:
        raise InputError(f"'{name}' must be a logistic regression of the treatment: give it family = \"binomial\".")
    check_combination(Choices(options))
    source = _exact_regression(OptionReader(options))
    model = source.model
    formula = model.formula
    if model.missing != "drop" or model.row_weights or model.test_fraction or formula.random or formula.offset:
        raise InputError(
            f"The propensity model '{name}' takes no weights, offset, held-out rows or random effects, and drops its "
            "incomplete rows. It can have site_effects."
        )
    if formula.has_dot:
        raise InputError(f"The propensity model '{name}' must name its terms, with no dot.")
    return Propensity(source=source, estimand=estimand, treated=treated)


def _validation(reader: OptionReader) -> Validation:
    reader.take_all("validate", "strategy", "no_intercept")
    model = replace(read_model(reader), **reader.take_all("missing", "site_effects"))
    horizon = reader.take("at") if model.formula.times else None
    return Validation(model=model, horizon=horizon, **_of_horizontal_kinds(reader))


def _with_intercept_and_penalty(reader: OptionReader, model: ModelSpec) -> ModelSpec:
    return replace(model, intercept=not reader.take("no_intercept"), **reader.take_all("l1", "l2", "test_fraction"))


def _missing(reader: OptionReader) -> Any:
    if reader.options.missing != "impute":
        reader.pass_over(["imputations"], "without --missing impute")
    return reader.take("missing")


def _horizontal_model(reader: OptionReader) -> ModelSpec:
    reader.pass_over(["match_ids"], "in horizontal mode, which joins nothing")
    model = _with_intercept_and_penalty(reader, read_model(reader))
    weights = reader.take("weights")
    if reader.options.epsilon is not None:
        check_formula_is_public(model.formula)
    factors = [*([column_named(weights)] if weights else []), *filter(None, [model.formula.trials])]
    row_weights = applied("*", *factors) if len(factors) > 1 else next(iter(factors), None)
    return replace(model, row_weights=row_weights, missing=_missing(reader))


def _solved_at_once(reader: OptionReader, model: ModelSpec, how: str) -> ModelSpec:
    """Return the model of a fit that has no rounds. A scaler matters to it only under a penalty."""
    reader.pass_over(OF_TRAINING_BY_ROUNDS, f"with {how}, which uses every site and has no rounds")
    if not model.penalised:
        reader.pass_over(["scaling"], "on an exact fit with no penalty, which is the same under every scaler")
    return replace(model, scaling=reader.take("scaling"))


def _exact_regression(reader: OptionReader) -> ExactRegression:
    reader.take("strategy")
    model = replace(_horizontal_model(reader), folds=reader.take("cv"), site_effects=reader.take("site_effects"))
    model = _solved_at_once(reader, model, "--strategy exact")
    model, errors = _with_errors(reader, model)
    model = with_competing_causes(reader, model)
    check_random_terms(model.formula)
    univariable = reader.take("univariable")
    if univariable and model.formula.has_dot:
        raise InputError("--univariable needs --features, or a formula that names its terms, with no dot.")
    is_validated_at_a_time = reader.options.leave_site_out and model.formula.times
    return ExactRegression(
        model=model,
        univariable=univariable or None,
        errors=errors,
        checks_dispersion=reader.options.errors == "auto" and _may_be_overdispersed(model),
        by_site=reader.take("by_site"),
        imputations=reader.take("imputations") if model.missing == "impute" else None,
        leaves_sites_out=reader.take("leave_site_out"),
        propensity=_propensity(reader),
        **({"at": reader.take("at")} if is_validated_at_a_time else {}) | read_exposure(reader, model),
        **_of_horizontal_kinds(reader),
    )


def _may_be_overdispersed(model: ModelSpec) -> bool:
    """Return whether the outcome is a count whose variance the family fixes, with nothing else to take up more."""
    is_count = model.loss.outcome.is_count or model.formula.trials is not None
    return is_count and not (model.likelihood.extra or model.formula.random or model.penalised)


def _with_errors(reader: OptionReader, model: ModelSpec) -> tuple[ModelSpec, str | None]:
    """Return the model with its clusters, and the kind of its standard errors if it can have any."""
    loss = model.loss
    if model.penalised:
        return model, None
    if reader.take("cluster"):
        reader.pass_over(["errors"], "with --cluster, whose errors are robust already")
        column = _site_or_column(reader, "cluster")[1]
        is_gee = column is not None and reader.take("correlation") == "exchangeable"
        return replace(model, cluster_column=column, correlation="exchangeable" if is_gee else None), "cluster"
    if loss.covariance != "classical":
        return model, loss.covariance if loss.errors_take_weights or not model.row_weights else None
    errors = reader.take("errors")
    if errors == "auto" and (reader.options.propensity or loss.outcome.has_causes):
        return model, "hc1"
    may_have_sampling_weights = model.row_weights and loss.known_dispersion
    return model, "classical" if errors == "auto" and not may_have_sampling_weights else errors


def _regression_by_rounds(reader: OptionReader) -> RegressionByRounds:
    name = reader.take("strategy")
    model = replace(_horizontal_model(reader), scaling=reader.take("scaling"))
    if is_own(name):
        reader.pass_over(OF_OUR_STRATEGIES, "under a Flower strategy, which combines the updates in its own way")
    _pass_over_what_the_rounds_do_not_read(reader)
    settings = reader.take_all(*OF_TRAINING_BY_ROUNDS)
    random_start = settings.pop("init") == "random"
    settings["local"] = settings["local"] and SITES_OWN_RULE
    if is_own(name):
        settings["is_stock_mean"] = is_stock_mean(name)
        name = OWN
        if "mu" not in reader.options.model_fields_set:
            settings["mu"] = 0.0
    return RegressionByRounds(
        model=model, strategy=name, random_start=random_start, **settings, **_of_horizontal_kinds(reader)
    )


def _pass_over_what_the_rounds_do_not_read(reader: OptionReader) -> None:
    options = reader.options
    for option in _OF_THE_STRATEGIES:
        readers = [name for name, strategy in STRATEGIES.items() if option in strategy.options]
        if option not in strategy_named(options.strategy).options:
            reason = f"without --strategy {readers[0]}" if len(readers) == 1 else f"with --strategy {options.strategy}"
            reader.pass_over([option], reason)
    if options.aggregate != "trimmed-mean":
        reader.pass_over(["trim"], "without --aggregate trimmed-mean")
    if options.fraction == 1:
        reader.pass_over(["sampling"], "when every site trains in every round")
    if options.epsilon is not None:
        reader.pass_over(["batch_size", "backend"], "with --epsilon, which steps on whole tables")
        if options.local_epochs == 1:
            reader.pass_over(["mu"], "with one local epoch")


def _joined_model(reader: OptionReader) -> ModelSpec:
    mode = f"--mode {reader.options.mode}"
    if not reader.options.id_column:
        raise InputError(f"{mode} needs --id-column.")
    model = replace(read_model(reader), missing=_missing(reader))
    if reader.options.strategy == EXACT:
        reader.take("strategy")
    reader.pass_over(["strategy"], f"with {mode}, which uses every site and has no rounds")
    reader.pass_over(["skip_refusing_sites"], f"with {mode}, which needs every party")
    if reader.options.secure != "on":
        reader.pass_over(["secure"], f"with {mode}, which always masks its cross products")
    return model


def _of_joined_kinds(reader: OptionReader) -> dict[str, Any]:
    return _of_every_kind(reader) | {"party_ids": reader.take("party_id"), "match_ids": reader.take("match_ids")}


def _vertical(reader: OptionReader) -> Vertical:
    model = replace(_with_intercept_and_penalty(reader, _joined_model(reader)), folds=reader.take("cv"))
    model = _solved_at_once(reader, model, Vertical.title)
    return Vertical(model=model, where=_where(reader), **_of_joined_kinds(reader))


def _transfer(reader: OptionReader) -> Transfer:
    model = _solved_at_once(reader, _joined_model(reader), Transfer.title)
    # Each party has a model of all the columns that it brings.
    model = replace(model, formula=parse_formula(formula_text(reader.options.target, None)))
    return Transfer(model=model, **reader.take_all("source", "features"), **_of_joined_kinds(reader))


_PARSERS: dict[Kind, Callable[[OptionReader], Analysis]] = {
    "describe": _description,
    "curves": _curves,
    "rates": _rates,
    "validate": _validation,
    "vertical": _vertical,
    "transfer": _transfer,
    "exact": _exact_regression,
    "rounds": _regression_by_rounds,
}
