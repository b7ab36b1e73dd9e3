"""What each kind of result shows in a paper."""

from collections.abc import Iterable
from dataclasses import replace
from functools import singledispatch

from silofit_common.results.curves import Curves
from silofit_common.results.description import HEADINGS, Description
from silofit_common.results.loading import results_of_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.multinomial import MultinomialModel
from silofit_common.results.rates import RateTable
from silofit_common.results.result import Result
from silofit_common.results.validation import ValidationResult
from silofit_server.report.curves import curves_figure, curves_table, curves_title
from silofit_server.report.effects import (
    balance_exhibit,
    effects_exhibit,
    standardised_quantity,
    subgroups_exhibit,
    what_is_standardised,
)
from silofit_server.report.figures import figures_of
from silofit_server.report.model_tables import (
    model_table,
    outcome_in_words,
    outcome_sentence,
    table_of_classes,
    univariable_sheet,
)
from silofit_server.report.over_time import (
    periods_exhibit,
    rates_exhibit,
    restricted_means_of_a_model,
    restricted_means_of_curves,
)
from silofit_server.report.paper import Exhibit, in_words, label_of
from silofit_server.report.sentences import model_name
from silofit_server.report.table_one import description_table
from silofit_server.report.validation import validation_exhibit


def exhibits_of(result: Result, name: str = "") -> list[Exhibit]:
    """Return the result's exhibits, the main one first. A caption ends with the analysis's name, if it has one."""
    return [_with_approximations(_main(result, f" ({name})" if name else ""), result), *findings_of(result, name)]


def findings_of(result: Result, name: str = "") -> list[Exhibit]:
    """Return the result's exhibits without the main one."""
    suffix = f" ({name})" if name else ""
    found = [each for model in results_of_kind(ModelFile, {name: result}).values() for each in _of_a_fit(model, suffix)]
    if isinstance(result, Curves) and any(each.restricted_means for each in result.curves):
        found.append(restricted_means_of_curves(result, suffix))
    if result.balance:
        found.append(balance_exhibit(f"Balance under the propensity weights{suffix}", result, result.balance))
    return [_with_approximations(each, result) for each in found]


def _with_approximations(exhibit: Exhibit, result: Result) -> Exhibit:
    footnote = " ".join(filter(None, [exhibit.table.footnote, *result.approximations]))
    caption = exhibit.table.caption + ", from blurred sums" * bool(result.blurred)
    return replace(exhibit, table=replace(exhibit.table, caption=caption, footnote=footnote))


def each_once(exhibits: Iterable[Exhibit]) -> list[Exhibit]:
    """Drop the repeats: analyses with the same weights and rows have the same table of balance."""
    first: dict[str, Exhibit] = {}
    for each in exhibits:
        is_balance = "balance.csv" in each.sheets
        first.setdefault(repr((each.table.lines, each.table.footnote)) if is_balance else each.table.caption, each)
    return list(first.values())


@singledispatch
def _main(result: Result, suffix: str) -> Exhibit:
    """Return the main exhibit. Each kind of result registers its own."""
    raise NotImplementedError


@_main.register
def _of_a_description(description: Description, suffix: str) -> Exhibit:
    by = f", by {label_of(description, description.options.by)}" if description.options.by else ""
    caption = f"Characteristics{by}{', weighted' * bool(description.balance)}{suffix}"
    lines = (
        [*line[:4], line.value and (int(line.value) if line.value.is_integer() else line.value)]
        for line in description.lines
    )
    return Exhibit(description_table(caption, description), sheets={"description.csv": [list(HEADINGS), *lines]})


@_main.register
def _of_curves(curves: Curves, suffix: str) -> Exhibit:
    table = curves_table(f"{curves_title(curves)}{suffix}", curves)
    headings, lines = curves.table
    return Exhibit(table, {"curves.svg": curves_figure(curves)}, {"curves.csv": [headings, *lines]})


_main.register(RateTable, rates_exhibit)


@_main.register
def _of_a_validation(result: ValidationResult, suffix: str) -> Exhibit:
    how = (
        "The model was fitted to these same rows, so the figures flatter it."
        if result.is_internal
        else "The model's coefficients were taken as given."
    )
    if result.event:
        how += f" The event is {in_words(result, result.event)}."
    caption = f"Performance of the model '{result.options.validate}'{suffix}"
    return validation_exhibit(caption, result, result.performance, how)


@_main.register
def _of_a_model(model: ModelFile, suffix: str) -> Exhibit:
    kind = model_name(model).removeprefix("a ").removeprefix("an ")
    caption = f"{kind[0].upper()}{kind[1:]} of {outcome_in_words(model)}{', weighted' * bool(model.balance)}{suffix}"
    if isinstance(model, MultinomialModel):
        return Exhibit(table_of_classes(caption, model))
    return Exhibit(model_table(caption, model), figures_of(model), univariable_sheet(model))


def _of_a_fit(model: ModelFile, suffix: str) -> list[Exhibit]:
    found = []
    if model.effects:
        quantities = standardised_quantity(model) + "s" * (not model.competing_levels)
        caption = f"Standardised {quantities} of {what_is_standardised(model)}{suffix}"
        found.append(effects_exhibit(caption, model, model.effects))
    if model.restricted_means:
        found.append(restricted_means_of_a_model(model, model.restricted_means, suffix))
    if model.periods:
        found.append(periods_exhibit(model, model.periods, suffix))
    if model.subgroups:
        found.append(subgroups_exhibit(suffix, model))
    if model.performance:
        how = "Each site's rows are predicted by the model that was fitted without that site."
        how += f" {outcome_sentence(model)}"
        found.append(validation_exhibit(f"Performance at a site left out{suffix}", model, model.performance, how))
    return found
