"""From flat options to a typed analysis. There is a function for each kind, which takes the options that it reads."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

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
    RegressionByRounds,
    SurvivalCurves,
    Transfer,
    Validation,
    Vertical,
)
from silofit_common.spec.exposure import read_exposure
from silofit_common.spec.models import (
    RANDOM_EFFECTS_NEED,
    check_formula_is_public,
    check_random_effects,
    check_terms_are_known_at_entry,
    likelihood_of,
    read_model,
    read_noise,
)
from silofit_common.spec.options import DESCRIBING, OF_CURVES, Options
from silofit_common.spec.reading import OptionReader
from silofit_common.spec.strategies import EXACT, OWN, STRATEGIES, is_own, strategy_named

_OF_THE_ROUNDS = (
    "rounds", "target_loss", "patience", "fraction", "lr", "lr_decay", "init", "min_sites", "sampling", "aggregate",
    "trim",
)  # fmt: skip
_OF_THE_STRATEGIES = tuple(dict.fromkeys(option for each in STRATEGIES.values() for option in each.options))
OF_TRAINING_BY_ROUNDS = (*_OF_THE_ROUNDS, *_OF_THE_STRATEGIES)
# What our own loop does with these, a Flower strategy does in its own way or not at all.
OF_OUR_OWN_LOOP = ("target_loss", "patience", "min_sites", "server_lr", "momentum", "aggregate", "trim")
_NEED_EXACT_FIGURES = (
    "missing", "weights", "test_fraction", "cv", "site_effects", "by_site", "cluster", "errors", "mode", "aggregate",
    "target_loss", "patience", "init", "scaling", "complete", "keep_case", "exposure", "propensity", "validate",
    "leave_site_out",
)  # fmt: skip
_IMPUTATION_NEEDS = (
    "--missing impute needs --strategy exact in horizontal mode, with no penalty and no MAE, because Rubin's rules "
    "combine standard errors."
)
_NOTHING_BY_SITE = "--epsilon gives no figures by site, so it takes no random effects and no --by site."


def parse_analysis(reader: OptionReader) -> Analysis:
    options = reader.options
    if options.epsilon is not None:
        reader.refuse(_NEED_EXACT_FIGURES, "--epsilon cannot go with {flags}, which would need figures without noise.")
    if options.describe:
        analysis: Analysis = _description(reader)
    elif options.curves:
        analysis = _curves(reader)
    elif options.validate:
        analysis = _validation(reader)
    elif reader.take("mode") == "vertical":
        analysis = _vertical(reader)
    elif options.mode == "transfer":
        analysis = _transfer(reader)
    elif reader.take("strategy") == EXACT:
        analysis = _exact_regression(reader)
    else:
        analysis = _regression_by_rounds(reader)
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
    """Whether the option names the sites, and otherwise the column that it names."""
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
    if by_site and reader.options.propensity:
        raise InputError("A description by site cannot go with propensity weights.")
    reader.take("strategy")  # a study's default, which its descriptions need not undo
    if reader.options.target == columns[0]:
        reader.take("target")
    of_models = [name for name in reader.unused if name not in DESCRIBING]
    reader.refuse(of_models, "A description fits no model, so it takes no {flags}.")
    if len(set(map(key, columns))) < len(columns):
        raise InputError("--describe names a column twice.")
    if analysis.noise and by_site:
        raise InputError(_NOTHING_BY_SITE)
    return analysis


def _curves(reader: OptionReader) -> SurvivalCurves:
    reader.take("strategy")  # a study's default, which its curves need not undo
    reader.take("target")
    reader.refuse(["epsilon"], "--curves cannot go with --epsilon.")
    reader.refuse([name for name in reader.unused if name not in OF_CURVES], "--curves takes no {flags}.")
    formula = parse_formula(reader.take("curves"))
    is_plain = not (formula.has_dot or formula.random or formula.offset) and formula.intercept
    groups = formula.variables
    if not (formula.times and is_plain) or len(groups) > 1 or any(each.shape or each.scale for each in groups):
        raise InputError(
            "--curves takes Surv(time, status) ~ 1, or one category after the ~, such as arm or I(age > 65)."
        )
    check_terms_are_known_at_entry(formula, groups)
    status = reader.take_all("event", "censored")
    model = ModelSpec(formula=formula, likelihood=Cox(), references=reader.take("reference"), **status)
    if reader.options.propensity and len(formula.times) > 1:
        raise InputError("Curves with late entry cannot go with propensity weights. A Cox model can.")
    times = tuple(sorted(set(reader.take("times"))))
    return SurvivalCurves(model=model, times=times, propensity=_propensity(reader), **_of_horizontal_kinds(reader))


def _propensity(reader: OptionReader) -> Propensity | None:
    """None too until the study has filled in the earlier analysis."""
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
    _check_can_be_validated(model)
    return Validation(model=model, **_of_horizontal_kinds(reader))


def _check_can_be_validated(model: ModelSpec) -> None:
    if model.loss.outcome.is_ordered or model.formula.trials:
        raise InputError("An ordinal model, or one of cbind(hits, misses), cannot be validated.")


def _with_intercept_and_penalty(reader: OptionReader, model: ModelSpec) -> ModelSpec:
    return replace(model, intercept=not reader.take("no_intercept"), **reader.take_all("l1", "l2", "test_fraction"))


def _horizontal_model(reader: OptionReader) -> ModelSpec:
    reader.pass_over(["match_ids"], "in horizontal mode, which joins nothing")
    model = _with_intercept_and_penalty(reader, read_model(reader))
    weights = reader.take("weights")
    if reader.options.epsilon is not None:
        if model.formula.random:
            raise InputError(_NOTHING_BY_SITE)
        check_formula_is_public(model.formula)
    factors = [*([column_named(weights)] if weights else []), *filter(None, [model.formula.trials])]
    row_weights = applied("*", *factors) if len(factors) > 1 else next(iter(factors), None)
    return replace(model, row_weights=row_weights, missing=reader.take("missing"))


def _solved_at_once(reader: OptionReader, model: ModelSpec, how: str) -> ModelSpec:
    """What exact, vertical and transfer fits share: they have no rounds, and a scaler matters only to a penalty."""
    reader.refuse(
        ["aggregate"],
        f"--aggregate {reader.options.aggregate} cannot go with {how}, which rests on plain sums over all the sites.",
    )
    reader.pass_over(OF_TRAINING_BY_ROUNDS, f"with {how}, which uses every site and has no rounds")
    if not model.penalised:
        reader.pass_over(["scaling"], "on an exact fit with no penalty, which is the same under every scaler")
    return replace(model, scaling=reader.take("scaling"))


def _without_imputation(reader: OptionReader, model: ModelSpec) -> None:
    if model.missing == "impute":
        raise InputError(_IMPUTATION_NEEDS)
    reader.pass_over(["imputations"], "without --missing impute")


def _refuse_what_a_baseline_rules_out(reader: OptionReader) -> None:
    family = f"--family {reader.options.family}"
    reader.refuse(
        ["no_intercept", "epsilon", *["site_effects"] * likelihood_of(reader.options).compares_within_sites],
        f"{family} cannot go with {{flags}}.",
    )
    if reader.options.errors == "hc3":
        raise InputError(f"{family} cannot go with --errors hc3. For robust errors, give --errors hc1.")


def _exact_regression(reader: OptionReader) -> ExactRegression:
    if likelihood_of(reader.options).has_baseline:
        _refuse_what_a_baseline_rules_out(reader)
    model = replace(_horizontal_model(reader), folds=reader.take("cv"), site_effects=reader.take("site_effects"))
    model = _solved_at_once(reader, model, "--strategy exact")
    model, errors = _with_errors(reader, model)
    has_classical_errors = model.loss.covariance == "classical" and not model.penalised
    by_site = has_classical_errors and reader.take("by_site")
    random = model.formula.random

    if reader.options.epsilon is not None and not model.loss.quadratic:
        raise InputError(
            "With --epsilon, --strategy exact fits squared error. For another loss or a family, give --strategy fedavg."
        )
    if model.site_effects and not model.intercept:
        raise InputError("--site-effects gives each site an intercept, so it cannot go with --no-intercept.")
    if by_site and (model.site_effects or random):
        raise InputError(
            "--by-site gives each site its own model, so it cannot go with --site-effects or random effects."
        )
    check_random_effects(model)
    if random:
        reader.refuse(
            ["cluster", "errors", "no_intercept"],
            "Random effects cannot go with --cluster, --errors or a model without an intercept.",
        )
        if not model.random_group:
            reader.refuse(["site_effects"], "A site's effect is random or fixed. Drop --site-effects or (1 | site).")
        if model.random_group and model.test_fraction:
            raise InputError(f"--test-fraction would split the rows of one '{model.random_group}'. Leave it out.")
    imputations = None
    if model.missing == "impute" and model.loss.covariance and not model.penalised:
        imputations = reader.take("imputations")
        if random or by_site or model.test_fraction:
            raise InputError(
                "--missing impute has one model for all the rows, so it cannot go with random effects, --by-site or "
                "--test-fraction. It does go with --site-effects."
            )
    else:
        _without_imputation(reader, model)
    analysis = ExactRegression(
        model=model,
        errors=errors,
        checks_dispersion=reader.options.errors == "auto" and _may_be_overdispersed(model),
        by_site=by_site,
        imputations=imputations,
        **read_exposure(reader, model),
        **_of_horizontal_kinds(reader),
    )
    return _with_propensity(reader, _leaving_sites_out(reader, analysis))


def _may_be_overdispersed(model: ModelSpec) -> bool:
    """Whether the outcome is a count whose variance the family fixes, with no parameter or random effect to spare."""
    is_count = model.loss.outcome.is_count or model.formula.trials is not None
    return is_count and not (model.likelihood.extra or model.formula.random or model.penalised)


def _leaving_sites_out(reader: OptionReader, analysis: ExactRegression) -> ExactRegression:
    if not reader.take("leave_site_out"):
        return analysis
    model = analysis.model
    _check_can_be_validated(model)
    reader.refuse(
        ["l1", "l2", "cv", "site_effects", "test_fraction", "weights", "propensity"],
        "--leave-site-out cannot go with {flags}.",
    )
    if model.formula.random or analysis.imputations or not (model.loss.quadratic or model.loss.is_a_likelihood):
        raise InputError("--leave-site-out needs the mse loss or a family, with no random effects or imputation.")
    return replace(analysis, leaves_sites_out=True)


def _with_propensity(reader: OptionReader, analysis: ExactRegression) -> ExactRegression:
    """The weights count neither people nor precision, so the errors are robust."""
    if reader.options.propensity is None:
        return analysis
    reader.refuse(
        ["weights", "by_site", "test_fraction", "l1", "l2", "cv"], "Propensity weights cannot go with {flags}."
    )
    model = analysis.model
    if model.formula.random or model.formula.trials or model.loss.covariance != "classical":
        raise InputError("Propensity weights need the mse loss or a family, with no random effects and no cbind().")
    if reader.options.errors == "classical":
        raise InputError("Propensity weights need robust errors, so leave out --errors classical.")
    errors = "hc1" if analysis.errors in ("auto", "classical") else analysis.errors
    return replace(analysis, errors=errors, propensity=_propensity(reader))


def _with_errors(reader: OptionReader, model: ModelSpec) -> tuple[ModelSpec, str | None]:
    """The model with its clusters, and the kind of its standard errors if it can have any."""
    loss = model.loss
    if model.penalised:
        return model, None
    if loss.takes_clusters and reader.take("cluster"):
        if reader.options.errors == "hc3":
            raise InputError("--cluster has its own small-sample factor, so it cannot go with --errors hc3.")
        reader.pass_over(["errors"], "with --cluster, whose errors are robust already")
        return replace(model, cluster_column=_site_or_column(reader, "cluster")[1]), "cluster"
    if loss.covariance == "classical":
        errors = reader.take("errors")
        may_be_sampled = model.row_weights and loss.known_dispersion
        return model, "classical" if errors == "auto" and not may_be_sampled else errors
    return model, loss.covariance if loss.errors_take_weights or not model.row_weights else None


def _regression_by_rounds(reader: OptionReader) -> RegressionByRounds:
    options = reader.options
    strategy = strategy_named(options.strategy)
    model = replace(_horizontal_model(reader), scaling=reader.take("scaling"))
    _without_imputation(reader, model)
    if model.likelihood.needs_exact_fit:
        raise InputError(f"--family {options.family} needs --strategy exact, with no --epsilon.")
    if model.formula.random:
        raise InputError(RANDOM_EFFECTS_NEED)
    if options.epsilon is not None and (not strategy.takes_noise or options.mu == "adaptive"):
        raise InputError("--epsilon takes --strategy exact, fedavg, fedsgd, or fedprox with a fixed --mu.")
    if strategy.needs_plain_sums:
        reader.refuse(
            ["aggregate"],
            f"--aggregate {options.aggregate} cannot go with --strategy {options.strategy}, which rests on plain sums "
            "over all the sites.",
        )
    if options.secure == "on":
        reader.refuse(
            ["aggregate"],
            f"--aggregate {options.aggregate} shows the server each site's update, so it cannot go with --secure on.",
        )
    if is_own(options.strategy):
        _leave_the_loop_to_flower(reader)
    _pass_over_what_the_rounds_do_not_read(reader)
    settings = reader.take_all(*OF_TRAINING_BY_ROUNDS)
    random_start = settings.pop("init") == "random"
    name = options.strategy
    if is_own(name):
        name = OWN
        if "mu" not in options.model_fields_set:
            settings["mu"] = 0.0
    return RegressionByRounds(
        model=model, strategy=name, random_start=random_start, **settings, **_of_horizontal_kinds(reader)
    )


def _leave_the_loop_to_flower(reader: OptionReader) -> None:
    if reader.options.secure == "on":
        raise InputError("A Flower strategy sees each site's update, so it cannot go with --secure on.")
    reader.pass_over(OF_OUR_OWN_LOOP, "under a Flower strategy, which runs its own loop")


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
    reader.refuse(
        ["loss"],
        f"{mode} fits the mse loss only. The others need each row's residual, and sharing those would show one party's "
        "values to another.",
    )
    model = replace(read_model(reader), missing=reader.take("missing"))
    if model.loss.is_a_likelihood or reader.options.weights:
        raise InputError(
            f"{mode} takes no --family, --link or --weights. Each gives every row a weight that only one party knows, "
            "and sharing those would show its values to another. For a yes/no outcome, fit a formula such as "
            'I(y == "yes") ~ x by least squares.'
        )
    if model.formula.random:
        raise InputError(RANDOM_EFFECTS_NEED)
    if model.formula.offset:
        raise InputError(f"{mode} takes no offset. Subtract it from the outcome, as in I(y - x).")
    _without_imputation(reader, model)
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
    mode = Transfer.title
    reader.refuse(
        ["formula"],
        f"{mode} takes no --formula: the source and the learner each have a model. Use --target and --features.",
    )
    reader.refuse(
        ["test_fraction"],
        f"{mode} holds no rows out, so it cannot take --test-fraction. It validates by cross-validation.",
    )
    reader.refuse(
        ["l1", "l2", "cv", "no_intercept"],
        f"{mode} chooses its penalty and fits an intercept. Leave out --l1, --l2, --cv and --no-intercept.",
    )
    model = _solved_at_once(reader, _joined_model(reader), mode)
    # Each party has a model of all the columns that it brings.
    model = replace(model, formula=parse_formula(formula_text(reader.options.target, None)))
    return Transfer(model=model, **reader.take_all("source", "features"), **_of_joined_kinds(reader))
