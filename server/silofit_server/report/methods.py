"""The methods of a study, as a paper would state them. Every sentence comes from what the results record."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import singledispatch
from importlib.metadata import version

from silofit_common.design.blur import EVENED, WEIGHTS_SD
from silofit_common.fields import by_column, recodings, split_pair
from silofit_common.maths.accounting import cost_of, epsilon_of
from silofit_common.names import counted, joined_by_and, key, level_order, spell
from silofit_common.results.curves import Curves
from silofit_common.results.description import Description
from silofit_common.results.loading import results_of_kind
from silofit_common.results.model import APPROXIMATE_ERRORS, ModelFile
from silofit_common.results.rates import RateTable
from silofit_common.results.result import Result
from silofit_common.results.terms import term_of
from silofit_common.results.validation import ALL_SITES, Performance, ValidationResult
from silofit_common.spec.job import Job
from silofit_common.spec.study import Study
from silofit_server.report.curves import events_in_words
from silofit_server.report.effects import standardised_quantity
from silofit_server.report.model_tables import errors_in_words, outcome_in_words, variable_label, variables_of
from silofit_server.report.paper import POPULATIONS, in_words, label_of, sites_in, with_unit_in_brackets
from silofit_server.report.sentences import ingredients, model_name

_MEASURES = {
    "auc": "the area under the ROC curve (AUC, with DeLong's interval)",
    "concordance": "Harrell's concordance within sites",
    "observed": "the observed risk",
    "brier": "the Brier score",
    "rmse": "the root mean squared error",
    "r2": "R²",
    "observed_expected": "the ratio of observed to expected events",
    "calibration_slope": "the calibration slope",
}


def methods(study: Study, results: Mapping[str, Result], failed: Collection[str]) -> list[str]:
    """Return two paragraphs: how the data were handled, and what was done with them."""
    analyses = [sentence for name, each in results.items() for sentence in _what_was_done(each, _aside(name))]
    if study.same_rows:
        analyses.append(
            "The analyses of complete rows all left out any row with a missing value that one of the models needed."
        )
    analyses += _said_once({name: list(_details(each)) for name, each in results.items()})
    if failed:
        analyses.append(f"{joined_by_and(map(repr, failed))} did not finish.")
    return [" ".join(_setting(study, results)), " ".join(analyses)] if results else analyses


def _aside(*names: str) -> str:
    return f" ({joined_by_and(names)})" if any(names) else ""


def _listed(labels: Iterable[str]) -> str:
    return joined_by_and(map(with_unit_in_brackets, labels))


def _said_once(statements: Mapping[str, list[str]]) -> list[str]:
    """Return each statement, with the analyses of which it is true."""
    true_of: dict[str, list[str]] = {}
    for name, own in statements.items():
        for statement in own:
            true_of.setdefault(statement, []).append(name)
    return [f"{statement}{_aside(*names) * (len(names) < len(statements))}." for statement, names in true_of.items()]


def _setting(study: Study, results: Mapping[str, Result]) -> Iterator[str]:
    sites = sorted({site for each in results.values() for site in sites_in(each)}, key=level_order)
    yield (
        f"We analysed data from {counted(len(sites), 'site')} ({joined_by_and(sites)}) with silofit "
        f"{version('silofit')}. No row left its site: each sent sums over its rows to a coordinating server."
    )
    if exact := [name for name, each in results_of_kind(Curves, results).items() if not each.approximate]:
        yield f"For the curves{_aside(*exact)}, each also sent its times of events and censorings."
    refusals = {
        name: [f"The policy at {site} refused, and its rows were not used" for site in each.refused]
        for name, each in results.items()
    }
    yield from _said_once(refusals)
    masked = [name for name, each in results.items() if each.secure]
    if not masked:
        yield "The sums were not masked, so the server saw those of each site."
    else:
        which = _aside(*masked) * (len(masked) < len(results))
        yield f"Secure aggregation masked the sums{which}, so that the server saw their totals over the sites."
        if own := list(dict.fromkeys(what for each in results.values() for what in _own_figures(each))):
            yield f"Of single sites, it also saw their own {joined_by_and(own)}."
    if (private := [each.privacy for each in results.values() if each.privacy]) and study.guarantee:
        epsilon = epsilon_of(sum(cost_of(each.epsilon, each.delta) for each in private), study.guarantee[1])
        together = {
            "epsilon": max(epsilon, study.guarantee[0]),
            "honest_sites": max(each.honest_sites for each in private),
        }
        yield f"The analyses shared one budget. {private[0].model_copy(update=together).in_words()}"


def _own_figures(result: Result) -> Iterator[str]:
    """Yield what the result shows of single sites."""
    if not result.privacy:
        yield "numbers of rows"
    if key(result.options.by or "") == "site":
        yield "descriptive tables"
    if any(site.means or site.metrics for site in result.sites.values()):
        yield from ("means", "errors of prediction")
    for model in results_of_kind(ModelFile, {"": result}).values():
        if any(each.sites for each in model.heterogeneity.values()):
            yield "coefficients"
        if model.site_intercepts or (model.random_effects and model.random_effects.sites):
            yield "intercepts"
    performance: Performance | None = getattr(result, "performance", None)
    if performance and any(line.site != ALL_SITES for line in performance.lines):
        yield "validation figures"


def _details(result: Result) -> Iterator[str]:
    """Yield the statements that several analyses may share."""
    options = result.options
    if result.blurred:
        yield (
            "So that no answer could be subtracted from another, the sums were blurred: each person counted with a "
            f"secret random weight of mean 1 and standard deviation {WEIGHTS_SD} (Evans, Zayatz and Slanta 1998), "
            "and the intervals allow for that"
        )
    if EVENED in result.notes:
        yield "The last rows of anybody whose number of rows was rare were left out"
    if options.describe:
        yield "Every figure of the description has noise" if result.privacy else "Any small cell was suppressed"
    for curves in results_of_kind(Curves, {"": result}).values():
        if curves.approximate:
            yield f"The curves are approximate: {curves.approximate}"
    if options.complete and not options.propensity:
        needed = dict.fromkeys(name for each in Job.of(options).analysis.complete for name in each.columns)
        yield f"Only rows with a value for {_listed(label_of(result, name) for name in needed)} were used"
    if options.where:
        yield f"Only rows with {options.where} were used"
    for column, codes in by_column(options.na).items():
        yield f"In {label_of(result, _as_written(column, options.na, '='))}, {joined_by_and(codes)} counted as missing"
    for column, changes in recodings(options.recode).items():
        pairs = (f"{old} as {new or 'missing'}" for old, new in changes.items())
        yield f"In {label_of(result, _as_written(column, options.recode, ':'))}, we recoded {joined_by_and(pairs)}"
    if balance := result.balance:
        treated = f", taking those with {in_words(result, balance.treated)} as treated" if balance.treated else ""
        yield (
            f"Rows were weighted by the propensity score from the model '{options.propensity}', for the effect in "
            f"{POPULATIONS[balance.estimand]}{treated}. We judged balance by standardised differences, and "
            "took the weights as known"
        )
    for model in results_of_kind(ModelFile, {"": result}).values():
        yield from _missing_values(model)
        if model.inference:
            yield f"Standard errors are {errors_in_words(model, model.inference)}"
        if model.approximate_errors:
            yield f"The standard errors are approximate: {APPROXIMATE_ERRORS}"


def _as_written(column: str, pairs: Iterable[str], mark: str) -> str:
    """Return the name that the pairs give to the column with this key."""
    return next(parts[0] for pair in pairs if (parts := split_pair(pair, mark)) and key(parts[0]) == column)


def _missing_values(model: ModelFile) -> Iterator[str]:
    is_filled = any(site.filled for site in model.sites.values())
    if imputation := model.imputation:
        yield (
            f"Missing values were imputed {imputation.count} times by chained equations with "
            f"{counted(imputation.cycles, 'cycle')}, compatibly with the analysis as in Bartlett et al. 2015, and the "
            "fits were pooled by Rubin's rules"
        )
        if model.guarded:
            yield "In each completed table, each person counted with a fresh secret weight near 1"
        for site, record in model.sites.items():
            if lacking := [label_of(model, name) for name, cells in record.filled.items() if cells >= record.rows]:
                yield f"No row at {site} had {_listed(lacking)}, so all its values there were imputed"
    elif is_filled:
        yield "Missing values were filled with the pooled mean"
    if model.flow.get("dropped") or any(site.dropped or site.suppressed for site in model.sites.values()):
        yield (
            "Rows with a missing value that was not filled in were left out"
            if imputation or is_filled
            else "Incomplete rows were left out"
        )


@singledispatch
def _what_was_done(result: Result, aside: str) -> Iterator[str]:
    """Yield the sentences of one kind of result, which registers its own. `aside` names the analysis."""
    raise NotImplementedError


@_what_was_done.register
def _described(description: Description, aside: str) -> Iterator[str]:
    column = description.options.by
    by = f" by {label_of(description, column)}, with standardised differences between the groups" if column else ""
    yield f"We described the {'weighted ' * bool(description.balance)}rows{by}{aside}."


@_what_was_done.register
def _drawn(curves: Curves, aside: str) -> Iterator[str]:
    events = joined_by_and(events_in_words(curves))
    what = f"survival, with {events} as the event, by the Kaplan-Meier"
    if curves.are_competing:
        what = f"the cumulative incidence of {events}, as competing events, by the Aalen-Johansen"
    by = f" for each level of {label_of(curves, curves.by)}" if curves.by else ""
    test = f", and compared the groups by a {'weighted ' * bool(curves.balance)}log-rank test stratified by site"
    yield f"We estimated {'weighted ' * bool(curves.balance)}{what} method{by}{test * bool(curves.log_rank)}{aside}."
    if curves.fine_gray:
        yield "We compared their cumulative incidence by the robust score test of a Fine-Gray model."
    if any(each.restricted_means for each in curves.curves):
        yield "The restricted mean survival is the area under the curve."


@_what_was_done.register
def _counted(rates: RateTable, aside: str) -> Iterator[str]:
    by = f" for each level of {label_of(rates, rates.by)}" if rates.by else ""
    bands = f" in bands of {label_of(rates, rates.time)}" * any(each.start is not None for each in rates.rates)
    yield f"We estimated the rate of {in_words(rates, rates.event)}{by}{bands}, with exact Poisson intervals{aside}."
    if rates.standardised:
        yield "We standardised it directly over the bands, with Fay and Feuer's intervals."


@_what_was_done.register
def _validated(result: ValidationResult, aside: str) -> Iterator[str]:
    rows = "the rows that it was fitted to" if result.is_internal else "these sites' rows"
    yield f"We assessed the model '{result.options.validate}' on {rows}, by {_measures(result.performance)}{aside}."


def _measures(performance: Performance) -> str:
    found = {line.statistic for line in performance.lines}
    measures = [text for name, text in _MEASURES.items() if name in found]
    words = joined_by_and([*measures, *["a decision curve"] * bool(performance.decision_curve)] or ["counts"])
    if performance.at:
        words += f", with risks at time {spell(performance.at)} and weights for the chance of being uncensored"
    return words


@_what_was_done.register
def _fitted(model: ModelFile, aside: str) -> Iterator[str]:
    terms = [_in_words(model, variable, names[0]) for variable, names in variables_of(model).items()]
    parts = [each for each in ingredients(model)[1:] if not each.startswith("propensity")]
    if model.balance:
        parts.append("propensity weights")
    if random := model.random_effects:
        method = "the Laplace approximation" if model.glm else "REML"
        parts.append(f"random effects for each {random.group or 'site'}, by {method}")
    if model.site_intercepts:
        parts.append("an intercept for each site")
    if share := model.options.test_fraction:
        parts.append(f"{spell(round(100 * share, 6))}% of each site's rows held out")
    if strata := re.findall(r"\bstrata\(([^()]+)\)", model.options.formula or ""):
        parts.append(f"strata of {joined_by_and(label_of(model, each) for each in strata)}")
    how = f", with {joined_by_and(parts)}" if parts else ""
    if model.rounds > 1:
        how += f", by {model.rounds:,} rounds of {model.method}"
    on = f" on {_listed(terms)}" if terms else ""
    yield f"We fitted {model_name(model)} of {outcome_in_words(model)}{on}{how}{aside}."
    yield from model.methods()
    if model.heterogeneity:
        yield (
            "Besides that fit of the pooled rows, each site fitted the model alone, and we combined those estimates "
            "by random-effects meta-analysis (REML)."
        )
    if effects := model.effects:
        when = f" at time {spell(effects.at)}" if effects.at else ""
        yield (
            f"From it we standardised the {standardised_quantity(model)}{when} at each level of "
            f"{label_of(model, effects.exposure)} to all the {'rows' if model.people is None else 'people'}, "
            "with delta-method intervals."
        )
    if model.restricted_means:
        yield "We standardised the restricted mean survival up to that time in the same way."
    if model.non_linearity:
        yield "We tested each curve against a straight line by Wald's test."
    if model.univariable:
        yield "We also fitted each term alone, on the same rows."
    if periods := model.periods:
        yield (
            f"In a second model, {label_of(model, periods.exposure)} had its own hazard ratio in each period, and we "
            "compared those by Wald's test."
        )
    if model.subgroups:
        variables = joined_by_and(label_of(model, each.variable) for each in model.subgroups)
        yield f"For subgroups by {variables}, we added the interaction with the exposure, and tested it by Wald's test."
    if model.performance:
        yield f"We refitted it without each site in turn, and assessed it there by {_measures(model.performance)}."


def _in_words(model: ModelFile, variable: str, first_term: str) -> str:
    term = term_of(model.terms[first_term])
    label = variable_label(model, term)
    if len(term.factors) > 1:
        return f"the interaction {label}"
    if term.curve_of:
        shape = {"ns": "a natural spline", "bs": "a B-spline"}.get(variable.partition("(")[0], "a polynomial")
        return f"{shape} of {label_of(model, term.curve_of)}"
    return label
