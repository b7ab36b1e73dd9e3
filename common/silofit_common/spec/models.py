"""From the options that say what to fit to a formula and a likelihood. Their names are looked up here."""

from collections.abc import Sequence
from dataclasses import replace

from silofit_common.design.selection import Public
from silofit_common.errors import InputError
from silofit_common.fields import dated_ranges, declared_levels, ranges
from silofit_common.formula.formula import Formula, formula_text, parse_formula
from silofit_common.formula.tree import Expr
from silofit_common.formula.variables import Variable
from silofit_common.likelihoods import LIKELIHOODS, LOSSES, families, plain_losses
from silofit_common.likelihoods.likelihood import Likelihood, SumOfLosses
from silofit_common.likelihoods.loss import Loss
from silofit_common.limits import MAX_LABEL_CHARS, MAX_LEVELS, MAX_TERMS
from silofit_common.names import find_level, joined_by_and, key
from silofit_common.spec.analyses import ModelSpec, Noise
from silofit_common.spec.options import Options, flag
from silofit_common.spec.reading import OptionReader


def likelihood_of(options: Options) -> Likelihood:
    """Return what --loss, --family and --link choose."""
    links = families().get(options.family, [])
    link = links[0] if links and options.link == "auto" else options.link
    if link not in links:
        raise InputError(f"--family {options.family} takes the links {joined_by_and(links or ['none'])}.")
    name = f"{options.family}-{link}"
    if name == "gaussian-identity":
        name = options.loss
    elif options.loss != Options.model_fields["loss"].default:
        raise InputError(f"--family and --link choose the loss, so they cannot go with --loss {options.loss}.")
    if name in LIKELIHOODS:
        kind = LIKELIHOODS[name]
        found: Likelihood = kind(**{field: getattr(options, option) for option, field in kind.options.items()})
        return found
    if name not in LOSSES:
        raise InputError(f"The loss '{name}' is not installed here.")
    given = {field: getattr(options, option) for option, field in LOSSES[name].options.items()}
    if lacking := [option for option in LOSSES[name].options if getattr(options, option) is None]:
        raise InputError(f"--family {options.family} needs {flag(lacking[0])}, such as {flag(lacking[0])} 1.5.")
    return SumOfLosses(loss=LOSSES[name](**{field: value for field, value in given.items() if value != "auto"}))


def read_model(reader: OptionReader) -> ModelSpec:
    """Return the parts that every kind of fit has. Each kind then adds those that it allows."""
    reader.take_all("loss", "family", "link")
    likelihood = likelihood_of(reader.options)
    loss = likelihood.row_loss()
    reader.take_all(*loss.options, *likelihood.options)
    reader.pass_over(["baseline_df"], "without --family flexible")
    for name in plain_losses():
        reader.pass_over(LOSSES[name].options, f"without --loss {name}")
    formula = _read_formula(reader)
    _check_outcome(reader.options, formula, loss)
    _check_strata(formula)
    if loss.outcome.has_causes:
        _check_causes(formula, reader.options.event)
    check_terms_are_known_at_entry(formula, formula.variables)
    return ModelSpec(
        formula=formula,
        likelihood=likelihood,
        finds_scale=loss.scale is not None and reader.options.delta == "auto",
        references=reader.take("reference"),
        event=reader.take("event") if formula.times or (loss.outcome.is_yes_or_no and not formula.trials) else None,
        censored=reader.take("censored") if formula.times else None,
    )


def _read_formula(reader: OptionReader) -> Formula:
    target, features, text = reader.take_all("target", "features", "formula").values()
    names = [key(name) for name in features or ()]
    if key(target) in names:
        raise InputError("The target cannot also be a feature.")
    if len(set(names)) < len(names):
        raise InputError("--features names a column twice.")
    if len(names) > MAX_TERMS:
        raise InputError(f"--features names {len(names):,} columns, and the limit is {MAX_TERMS:,}.")
    formula = parse_formula(text or formula_text(target, features))
    as_they_are = [each.feature for each in (*formula.outcome_variables, *formula.variables) if each.is_column]
    if key(reader.options.id_column or "") in map(key, as_they_are):
        raise InputError("The id column cannot be a feature or the target.")
    return formula


def _check_outcome(options: Options, formula: Formula, loss: Loss) -> None:
    outcome = loss.outcome
    if bool(formula.times) != outcome.is_timed:
        raise InputError(
            f"Surv() needs --family cox, flexible or fine-gray, and not {options.family}."
            if formula.times
            else f"--family {options.family} needs a formula such as Surv(time, status) ~ age."
        )
    has_levels = outcome.is_yes_or_no or outcome.is_ordered or outcome.is_unordered
    cure = "--family binomial for two, multinomial for more, or ordinal if they have an order"
    if key(options.target) in map(key, options.categorical) and not has_levels:
        raise InputError(f"'{options.target}' is the outcome. To read it as levels, give {cure}.")
    if formula.response.tree.kind == "text" and not has_levels:
        raise InputError(f"An outcome with levels needs {cure}.")


def _check_causes(formula: Formula, event: str | None) -> None:
    """Refuse a status in which the event cannot be told from the causes that compete with it."""
    [status] = formula.response.tree.args
    if status.kind == "truth":
        raise InputError(
            "Competing causes need a status with a level for each cause, and this is a condition. Write the status "
            'as it is, as in Surv(time, cause), and name the event with --event "LEVEL".'
        )
    if event is None:
        raise InputError('Name the cause of interest, with --event "LEVEL". In a study file, that is event = "LEVEL".')


def with_competing_causes(reader: OptionReader, model: ModelSpec) -> ModelSpec:
    """Return the model with the levels that compete with its event, if it is of a kind that predicts a risk."""
    if not model.loss.outcome.is_timed or model.likelihood.compares_within_sites:
        return model
    if (competing := reader.take("competing")) is None:
        return model
    _check_causes(model.formula, model.event)
    if both := [level for level in competing if find_level(level, [str(model.event), *(model.censored or ())])]:
        raise InputError(f"--competing names '{both[0]}', and so does --event or --censored. A level has one meaning.")
    return replace(model, competing=competing)


def _check_strata(formula: Formula) -> None:
    strata = {each.tree for each in formula.strata}
    for term in formula.terms:
        if len(term) == 1 and term[0].tree in strata:
            raise InputError(f"'{term[0].name}' makes the strata, so it cannot also be a term.")


def check_terms_are_known_at_entry(formula: Formula, variables: Sequence[Variable]) -> None:
    """Refuse a variable that tells when or how follow-up ended. A hazard model would read the outcome from it."""
    if not formula.times:
        return
    *start, stop = (each.tree for each in formula.times)
    at_entry = {key(column) for tree in start for column in tree.columns}
    [status] = formula.response.tree.args
    trees = {each.name: each.tree for each in (*variables, *formula.strata)}
    if formula.offset:
        trees["The offset"] = formula.offset
    for name, tree in trees.items():
        columns = set(map(key, tree.columns))
        if _tells_the_end(stop, columns, at_entry) or columns >= set(map(key, status.columns)):
            raise InputError(
                f"{name} tells when or how follow-up ended, which is the outcome itself. For an effect that changes "
                "over time, give each person a row for each period, and write Surv(start, stop, status) ~ "
                "arm * factor(period)."
            )


def _tells_the_end(stop: Expr, columns: set[str], at_entry: set[str]) -> bool:
    """Return whether these columns give the end of follow-up. A date of entry that is subtracted from it does not."""
    if stop.op == "column":
        return key(stop.text) in columns - at_entry
    parts = [each for each in stop.args if set(map(key, each.columns)) - at_entry]
    if stop.op == "-":
        return _tells_the_end(stop.args[0], columns, at_entry)
    needs = all if stop.op in ("+", "*", "/") else any
    return bool(parts) and needs(_tells_the_end(each, columns, at_entry) for each in parts)


def check_random_terms(formula: Formula) -> None:
    if formula.random is None:
        return
    if not formula.random.terms and not formula.random.intercept:
        raise InputError("The random part is empty.")
    for term in formula.random.terms:
        if not formula.has_dot and term not in formula.terms:
            name = ":".join(each.name for each in term)
            raise InputError(f"'{name}' has a random slope, so it must be a term of the formula too.")


def read_noise(reader: OptionReader) -> Noise | None:
    if reader.take("epsilon") is None:
        reader.pass_over(["dp_delta"], "without --epsilon")
        return None
    bounds = ranges(reader.take("bounds"))
    levels = declared_levels(reader.take("levels"), reader.options.codes)
    for column, names in levels.items():
        if not 2 <= len(names) <= MAX_LEVELS or max(map(len, names)) > MAX_LABEL_CHARS or column in bounds:
            raise InputError(f"--levels {column} needs 2 to {MAX_LEVELS} levels, and no --bounds beside it.")
    public = Public(bounds=bounds, levels=levels, dates=dated_ranges(reader.options.bounds))
    return Noise(epsilon=reader.take("epsilon"), delta=reader.take("dp_delta"), public=public)


def check_formula_is_public(formula: Formula) -> None:
    """Refuse a term that depends on exact figures of the rows, which a job with noise does not get."""
    for each in (formula.response, *formula.variables):
        shape = each.shape
        if each.scale or (shape and shape.family == "poly"):
            raise InputError(
                f"{each.name} needs pooled moments, which --epsilon does not give. Use I(...), or poly with raw=TRUE."
            )
        if shape and shape.family != "raw" and (not shape.boundary or (shape.inner_knots and not shape.knots)):
            raise InputError(f"With --epsilon, {each.name} needs public knots and Boundary.knots.")
