"""What changes with the follow-up: restricted means, a hazard ratio for each period, and rates in bands of time."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from silofit_common.figures import number, p_value
from silofit_common.names import spell
from silofit_common.results.curves import Curves
from silofit_common.results.description import ALL
from silofit_common.results.estimates import Coefficient
from silofit_common.results.exposure import DIFFERENCE, Effects, Periods, as_ratio
from silofit_common.results.model import ModelFile
from silofit_common.results.rates import RateTable
from silofit_common.text_table import TextTable
from silofit_server.report.curves import ABOUT, events_in_words
from silofit_server.report.effects import ESTIMATE_HEADINGS
from silofit_server.report.forest import ForestRow, forest_of
from silofit_server.report.model_tables import (
    adjustment_sentence,
    estimate_heading,
    estimate_text,
    outcome_sentence,
    time_label,
)
from silofit_server.report.paper import (
    INDENT,
    Exhibit,
    censoring_sentence,
    in_words,
    label_of,
    who_is_in,
    with_interval,
)

RestrictedMean = tuple[float, str | None, Coefficient]  # its time, the group that it is compared with, and its line


def _band(start: float, end: float | None) -> str:
    return f"after {spell(start)}" if end is None else f"{spell(start)} to {spell(end)}"


def _restricted_means(caption: str, means: Iterable[RestrictedMean], footnote: str, mark: str = "") -> Exhibit:
    lines = []
    sheet: list[list[Any]] = [["time", "group", "against", *ESTIMATE_HEADINGS, "p.value"]]
    for time, against, line in means:
        what = f"difference, {line.term} against {against}" if against else "all" if line.term == ALL else line.term
        p = line.p if against else None
        lines.append([f"Up to {spell(time)}: {what}", mark + with_interval(line), p_value(p)])
        sheet.append([time, line.term, against, line.estimate, line.error, line.low, line.high, p])
    table = TextTable(["", "Mean time (95% CI)", "p"], lines, caption, footnote).without_empty_columns()
    return Exhibit(table, sheets={"restricted_mean.csv": sheet})


def restricted_means_of_curves(result: Curves, suffix: str) -> Exhibit:
    by = f", by {label_of(result, result.by)}" if result.by else ""
    footnote = (
        f"{who_is_in(result)} Time is {label_of(result, result.time)}. Each figure is the mean time without "
        f"{events_in_words(result)[0]} up to the stated time, which is the area under the Kaplan-Meier curve. A group "
        "with a shorter follow-up has none."
    )
    footnote += f" A figure with {ABOUT} is approximate, as the curves are." * bool(result.approximate)
    caption = (
        f"Restricted mean time without {events_in_words(result)[0]}{by}{', weighted' * bool(result.balance)}{suffix}"
    )
    return _restricted_means(caption, result.restricted_means(), footnote, ABOUT * bool(result.approximate))


def restricted_means_of_a_model(model: ModelFile, means: Effects, suffix: str) -> Exhibit:
    assert means.at
    reference = next(iter(means.means))
    lines: list[RestrictedMean] = [(means.at, None, each) for each in means.of_levels()]
    for (kind, level), line in means.contrasts().items():
        lines += [(means.at, reference, replace(line, term=level))] * (kind == DIFFERENCE)
    events = " or ".join([in_words(model, model.event), *model.competing_levels])
    exposure = label_of(model, means.exposure)
    footnote = (
        f"{who_is_in(model)} Time is {time_label(model)}. Each figure is the mean time without {events} up to the "
        f"stated time, as the model predicts it with everybody given that level of {exposure}. "
        f"{adjustment_sentence(model, means.exposure)}"
    )
    return _restricted_means(
        f"Standardised restricted mean time without {events}, by {exposure}{suffix}", lines, footnote
    )


def periods_exhibit(model: ModelFile, periods: Periods, suffix: str) -> Exhibit:
    """Show the ratios. periods.csv has the coefficients, and the ratios beside them."""
    exposure = label_of(model, periods.exposure)
    levels = {each.term: model.terms[each.term].level for each in periods.effects}
    lines, drawn = [], []
    sheet: list[list[Any]] = [["term", "from", "to", "events", *ESTIMATE_HEADINGS, "p.value"]]
    sheet[0] += ["ratio", "ratio.low", "ratio.high"]
    for each in periods.effects:
        line = each.line
        name = _band(each.start, each.end) + (f", {levels[each.term]}" if len(levels) > 1 else "")
        lines.append([name, f"{each.events:,}", estimate_text(model, line), p_value(line.p if line else None)])
        drawn.append(ForestRow(name, estimate_text(model, line), line))
        figures: list[float | None] = [None] * 8
        if line:
            ratio = as_ratio(line)
            figures = [line.estimate, line.error, line.low, line.high, line.p, ratio.estimate, ratio.low, ratio.high]
        sheet.append([each.term, each.start, each.end, each.events, *figures])
    if periods.differ:
        lines.append(["The same in all periods", "", "", p_value(periods.differ.p)])
    compared = f"one more unit of {exposure}"
    if reference := model.reference_levels.get(periods.exposure):
        compared = f"{exposure}{f' = {next(iter(levels.values()))}' * (len(levels) == 1)} against {reference}"
    footnote = (
        f"{who_is_in(model)} {outcome_sentence(model)} Each ratio is for {compared}, among those who were still at "
        f"risk in that period. {adjustment_sentence(model, periods.exposure)} {model.explanations()[0]}"
    )
    headings = [time_label(model), "Events", estimate_heading(model), "p"]
    table = TextTable(headings, lines, f"Hazard ratio of {exposure} in each period{suffix}", footnote)
    figure = forest_of(f"{compared}, by period", drawn, "hazard ratio", 0.0, True)
    return Exhibit(table, {"periods.svg": figure}, {"periods.csv": sheet})


def rates_exhibit(result: RateTable, suffix: str) -> Exhibit:
    def shown(estimate: float, low: float, high: float) -> str:
        return with_interval(Coefficient("", estimate, low=low, high=high))

    lines = []
    for group in dict.fromkeys(each.group for each in result.rates):
        *bands, total = (each for each in result.rates if each.group == group)
        name = "All" if group == ALL or not result.by else f"{label_of(result, result.by)} = {group}"
        for each in (total, *bands):
            label = name if each.start is None else INDENT + _band(each.start, each.end)
            lines.append([label, f"{each.events:,}", number(each.person_time, 6), shown(*each[5:])])
        if group in result.standardised:
            lines.append([f"{INDENT}standardised", "", "", shown(*result.standardised[group])])
    event, time = in_words(result, result.event), label_of(result, result.time)
    notes = [who_is_in(result), f"The event is {event}, and time is {time}.", censoring_sentence(result.other_endings)]
    notes.append("The intervals are exact ones for a Poisson count.")
    if any(each.start is not None for each in result.rates):
        notes.append("A band takes in its end, and not its start.")
    if result.standardised:
        notes.append(
            "A standardised rate is the mean of the bands' rates, weighted by the standard population. Its interval "
            "is Fay and Feuer's."
        )
    per = "per unit of time" if result.options.per == 1 else f"per {number(result.options.per, 9)} units of time"
    headings = ["", "Events", "Time at risk", f"Rate {per} (95% CI)"]
    by = f", by {label_of(result, result.by)}" if result.by else ""
    sheet_headings, sheet = result.table
    table = TextTable(headings, lines, f"Rate of {event}{by}{suffix}", " ".join(notes))
    return Exhibit(table, sheets={"rates.csv": [sheet_headings, *sheet]})
