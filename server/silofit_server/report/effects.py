"""An exposure's standardised effect, its effect in subgroups, and the balance that propensity weights give."""

import math
from typing import Any

from silofit_common.design.outcome import is_binary
from silofit_common.design.selection import OFFSET
from silofit_common.figures import exp, number, p_value
from silofit_common.formula.formula import parse_formula
from silofit_common.formula.tree import Expr, applied, constant
from silofit_common.names import joined_by_and, spell
from silofit_common.results.estimates import Coefficient
from silofit_common.results.exposure import RATIO, BalanceTable, Effects, as_ratio
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.linking import formula_of
from silofit_common.text_table import TextTable
from silofit_server.report.forest import ForestRow, forest_of
from silofit_server.report.model_tables import (
    adjustment_sentence,
    count_heading,
    estimate_heading,
    estimate_text,
    levels_of_the_event,
    outcome_in_words,
    outcome_sentence,
    time_label,
)
from silofit_server.report.paper import (
    INDENT,
    Exhibit,
    capitalised,
    fixed,
    in_words,
    label_of,
    who_is_in,
    with_interval,
)
from silofit_server.report.svg import CHARACTER, COLOURS, WIDTH, Figure, shortened, span

ESTIMATE_HEADINGS = ["estimate", "std.error", "conf.low", "conf.high"]
_LOG_BASES = {"log": math.e, "log2": 2.0, "log10": 10.0, "log1p": math.e}


def _figures(line: Coefficient | None) -> list[float | None]:
    return [line.estimate, line.error, line.low, line.high] if line else [None] * 4


def standardised_quantity(model: ModelFile) -> str:
    outcome = model.loss.outcome
    is_zero_or_one = is_binary(model.target_mean, model.target_sd) and OFFSET not in model.derived
    if model.competing_levels:
        return "cumulative incidence"
    if outcome.is_yes_or_no or outcome.is_timed or is_zero_or_one:
        return "risk"
    return "geometric mean" if _logarithm_in(model) else "mean"


def what_is_standardised(model: ModelFile) -> str:
    if model.has_event:
        return in_words(model, model.event)
    logarithm = _logarithm_in(model)
    return in_words(model, logarithm[0]) if logarithm else outcome_in_words(model)


def _logarithm_in(model: ModelFile) -> tuple[Expr, float] | None:
    """Return what the outcome is the logarithm of, and the base, if it is one."""
    tree = model.derived.get(model.target)
    if tree is None:
        return None
    if tree.op == "/" and all(each.op == "log" for each in tree.args) and tree.args[1].args[0].op == "number":
        return tree.args[0].args[0], tree.args[1].args[0].numbers[0]
    if tree.op not in _LOG_BASES:
        return None
    return applied("+", constant(1.0), *tree.args) if tree.op == "log1p" else tree.args[0], _LOG_BASES[tree.op]


def _has_ratios(model: ModelFile) -> bool:
    """Return whether the outcome has a true 0: not if it was centred, or mixes a logarithm with more."""
    tree = model.derived.get(model.target)
    if tree is None or model.has_event or _logarithm_in(model):
        return True
    is_centred = parse_formula(formula_of(model.options)).response.scale is not None
    return not (is_centred or any(each.op in _LOG_BASES for each in tree.walk()))


def effects_exhibit(caption: str, model: ModelFile, effects: Effects) -> Exhibit:
    """Show the standardised effects. Of a logarithm, effects.csv has the logarithms' means and difference."""
    quantity = standardised_quantity(model)
    is_a_share = quantity in ("risk", "cumulative incidence")
    unit, of_a_level, of_a_difference = (100, ", %", ", percentage points") if is_a_share else (1, "", "")
    exposure = label_of(model, effects.exposure)
    reference = next(iter(effects.means))
    _, base = _logarithm_in(model) or (None, None)
    levels = effects.of_levels("logit" if is_a_share else "log" if model.link == "log" else "plain")
    contrasts = {each: line for each, line in effects.contrasts(base).items() if each[0] != RATIO or _has_ratios(model)}
    shown_levels = [_as_power(each, base) for each in levels] if base else levels
    widest = max((each.high or 0) - (each.low or 0) for each in shown_levels) * unit

    def shown(line: Coefficient) -> str:
        return "{} ({} to {})".format(
            *fixed([unit * (each or 0) for each in (line.estimate, line.low, line.high)], widest, 3)
        )

    name = capitalised(quantity)
    lines = [[f"{name} if {exposure} = {each.term}{of_a_level}", shown(each), ""] for each in shown_levels]
    for (kind, level), line in contrasts.items():
        if kind == RATIO:
            lines.append([f"{name} ratio, {level} against {reference}", with_interval(line, True), p_value(line.p)])
        elif not base:
            lines.append([f"{name} {kind}, {level} against {reference}{of_a_difference}", shown(line), p_value(line.p)])
    sheet: list[list[Any]] = [[line.term, *_figures(line)] for line in (*levels, *contrasts.values())]
    table = TextTable(["", "Estimate (95% CI)", "p"], lines, caption, _effects_footnote(model, effects))
    return Exhibit(table, sheets={"effects.csv": [["contrast", *ESTIMATE_HEADINGS], *sheet]})


def _as_power(line: Coefficient, base: float) -> Coefficient:
    estimate, low, high = (exp((each or 0.0) * math.log(base)) for each in (line.estimate, line.low, line.high))
    return Coefficient(line.term, estimate, low=low, high=high)


def _effects_footnote(model: ModelFile, effects: Effects) -> str:
    when = f" by {time_label(model)} = {spell(effects.at)}" if effects.at else ""
    levels = levels_of_the_event(model) if model.has_event else ""
    over = "the pooled rows"
    if model.people is not None:
        over = (
            "all the people"
            if model.people == model.rows
            else "all the people, each with the values of their first row"
        )
    notes = [
        who_is_in(model),
        f"Each {standardised_quantity(model)} is of {what_is_standardised(model)}{levels}{when}.",
        f"It is the model's prediction with everybody given that level of {label_of(model, effects.exposure)}, "
        f"averaged over {over}.",
        adjustment_sentence(model, effects.exposure),
    ]
    if OFFSET in model.derived:
        notes.append(f"Each row keeps its own offset, {model.derived[OFFSET]}.")
    if model.competing_levels:
        notes.append(f"It allows for {joined_by_and(model.competing_levels)}, whose hazard has a model of its own.")
    elif effects.at:
        notes.append("Follow-up that ended in any other way is censored. Nothing is taken to compete with the event.")
    return " ".join(notes)


def subgroups_exhibit(suffix: str, model: ModelFile) -> Exhibit:
    """Show the effect in subgroups. subgroups.csv has the coefficients, and the ratios beside them."""
    exposures = list(dict.fromkeys(each.exposure for group in model.subgroups for each in group.effects))
    lines, drawn, sheet = [], [], []
    for group in model.subgroups:
        label = label_of(model, group.variable)
        p = group.interaction.p if group.interaction else None
        lines.append([label, "", "", "", p_value(p)])
        drawn.append(ForestRow(label, "" if p is None else f"interaction p {'= ' * (p >= 0.001)}{p_value(p)}"))
        for each in group.effects:
            name = INDENT + each.level + (f", {each.exposure}" if len(exposures) > 1 else "")
            text = estimate_text(model, each.line)
            lines.append([name, number(each.people or each.rows, 9), number(each.events, 9), text, ""])
            drawn.append(ForestRow(name, text, each.line))
            ratio = each.line and as_ratio(each.line)
            ratios = [ratio.estimate, ratio.low, ratio.high] if ratio else [None] * 3
            counts = [group.variable, each.level, each.exposure, each.rows, each.events]
            sheet.append([*counts, *_figures(each.line), each.line and each.line.p, p, *ratios * bool(model.ratio)])
    overall = [line for line in model.coefficient_lines() if line.term in exposures]
    if len(overall) == 1 == len(model.terms_of(model.terms[overall[0].term].column)):
        drawn.append(ForestRow("All", estimate_text(model, overall[0]), overall[0], is_total=True))
    column, _, level = exposures[0].partition("=") if exposures[0] not in model.derived else (exposures[0], "", "")
    exposure = label_of(model, column) + (f" = {level}" if level and len(exposures) == 1 else "")
    against = f" against {model.reference_levels[column]}" if column in model.reference_levels else ""
    footnote = (
        f"{who_is_in(model)} {outcome_sentence(model)} Each estimate is for {exposure}{against or ' = 1 against 0'} "
        f"within that subgroup, from the model with their interaction added. {adjustment_sentence(model, column)} "
        f"{' '.join(model.explanations()[:1])}".strip()
    )
    caption = f"{capitalised(outcome_in_words(model))}: {exposure}{against}, in subgroups{suffix}"
    headings = ["variable", "level", "term", "n", "events", *ESTIMATE_HEADINGS, "p.value", "p.interaction"]
    headings += ["ratio", "ratio.low", "ratio.high"] * bool(model.ratio)
    table = TextTable(
        ["", count_heading(model), "Events", estimate_heading(model), "p for interaction"], lines, caption, footnote
    )
    figure = forest_of(f"{exposure}{against}, by subgroup", drawn, model.ratio or "coefficient", 0.0, bool(model.ratio))
    return Exhibit(table.without_empty_columns(), {"subgroups.svg": figure}, {"subgroups.csv": [headings, *sheet]})


def balance_exhibit(caption: str, result: Result, balance: BalanceTable) -> Exhibit:
    def term_label(term: str) -> str:
        column, level = balance.levels.get(term, (term, ""))
        return label_of(result, column) + (f" = {level}" if level else "")

    differences = {term_label(term): pair for term, pair in balance.differences.items()}
    lines = [[label, *(f"{each:z.3f}" for each in pair)] for label, pair in differences.items()]
    for group, rows, effective in zip(("untreated", "treated"), balance.rows, balance.effective_rows, strict=True):
        lines.append([f"Effective sample size, {group}", f"{rows:,}", f"{effective:,.1f}"])
    footnote = (
        f"{who_is_in(result)} A standardised difference is the treated's mean less the others', over the two groups' "
        "pooled SD before weighting."
    )
    table = TextTable(["Standardised difference", "Before weighting", "After weighting"], lines, caption, footnote)
    sheet: list[list[Any]] = [["term", "smd_before", "smd_after"]]
    sheet += [[term, *pair] for term, pair in balance.differences.items()]
    return Exhibit(table, {"balance.svg": _love_plot(differences)} if differences else {}, {"balance.csv": sheet})


def _love_plot(differences: dict[str, tuple[float, float]]) -> str:
    _, widest = span([0.12, *(abs(each) for pair in differences.values() for each in pair)])
    left = min(CHARACTER * max(map(len, differences)) + 14, 220)
    figure = Figure.of_rows("Balance", (0.0, widest), len(differences), left)
    figure.across("absolute standardised difference")
    figure.mark(0.1)
    figure.text(WIDTH - 130, 16, "● before weighting", "end", f'fill="{COLOURS[1]}"')
    figure.text(WIDTH - 16, 16, "● after weighting", "end", f'fill="{COLOURS[0]}"')
    by_size = sorted(differences.items(), key=lambda item: abs(item[1][0]))
    for y, (label, (before, after)) in enumerate(by_size):
        figure.text(4, figure.at(0, y)[1] + 4, shortened(label, 32), "start")
        figure.dot(abs(before), y, COLOURS[1], 4.5)
        figure.dot(abs(after), y, COLOURS[0])
    return str(figure)
