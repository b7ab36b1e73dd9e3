"""A model's table for a paper, with labels and reference rows, and several models side by side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from silofit_common.design.plan import INTERCEPT
from silofit_common.design.terms import Term
from silofit_common.figures import number, p_value
from silofit_common.results.effects import as_ratio
from silofit_common.results.estimates import Coefficient
from silofit_common.results.model import ModelFile
from silofit_common.results.terms import term_of
from silofit_server.report.paper import (
    INDENT,
    NOT_ESTIMABLE,
    PaperTable,
    capitalised,
    label_of,
    sites_in,
    who_is_in,
    with_interval,
)

REFERENCE = "reference"
ESTIMANDS = {"ate": "ATE", "att": "ATT", "overlap": "overlap"}


@dataclass(frozen=True)
class Row:
    label: str
    variable: str  # the term of the formula that it belongs to
    term: str | None = None  # that has its coefficient. A heading and a reference level have none
    level: str | None = None  # of a category by itself

    @property
    def is_heading(self) -> bool:
        return self.term is None and self.level is None


def variables_of(model: ModelFile) -> dict[str, list[str]]:
    """The coefficients of each term of the formula."""
    group_of = {name: group for group, names in model.groups.items() for name in names}
    found: dict[str, list[str]] = {}
    for name, record in model.terms.items():
        features = ":".join(column for column, _ in term_of(record).reads)
        found.setdefault(group_of.get(name, features), []).append(name)
    return found


def variable_label(model: ModelFile, term: Term) -> str:
    """Of the variable that has this term."""
    names = (label_of(model, each.reads[0][0]) + (" (curve)" if each.curve_of else "") for each in term.factors)
    return " × ".join(names)


def _rows(model: ModelFile) -> Iterator[Row]:
    """The intercept of a model of ratios is no ratio, so it has no row."""
    if model.has_intercept and not model.ratio:
        yield Row("Intercept", INTERCEPT, INTERCEPT)
    for variable, names in variables_of(model).items():
        terms = [term_of(model.terms[name]) for name in names]
        label = variable_label(model, terms[0])
        if len(names) == 1 and all(level is None for _, level in terms[0].reads):
            yield Row(label, variable, names[0])
            continue
        yield Row(label, variable)
        if terms[0].is_plain:
            own = {model.terms[name].level: name for name in names}
            for level in model.levels[model.terms[names[0]].column]:
                yield Row(INDENT + level, variable, own.get(level), level)
        else:
            for name, term in zip(names, terms, strict=True):
                parts = (each.reads[0][1] or each.name for each in term.factors if not each.number)
                yield Row(INDENT + " × ".join(parts), variable, name)


def estimate_text(model: ModelFile, line: Coefficient | None) -> str:
    return with_interval(line and (as_ratio(line) if model.ratio else line), bool(model.ratio))


def _estimates(model: ModelFile) -> dict[Row, str]:
    lines = {line.term: line for line in model.coefficient_lines()}
    cells = {}
    for row in _rows(model):
        if row.term is None:
            cells[row] = "" if row.is_heading else REFERENCE
        else:
            cells[row] = estimate_text(model, lines[row.term]) if model.can_estimate(row.term) else NOT_ESTIMABLE
    return cells


def estimate_heading(model: ModelFile) -> str:
    return capitalised(model.ratio or "coefficient") + (" (95% CI)" if model.standard_errors else "")


def model_table(caption: str, model: ModelFile) -> PaperTable:
    p_values = {line.term: line.p for line in model.coefficient_lines()}
    lines = []
    for row, estimate in _estimates(model).items():
        category = row.variable if row.term is None else model.terms[row.term].column if row.level else ""
        counts = model.level_counts.get(category, {}).get(row.level or "", (None, None))
        test = model.tests.get(row.variable) if row.is_heading else None
        p = p_value(test.p if test else p_values.get(row.term or ""))
        across_sites = model.heterogeneity.get(row.term or "")
        meta = [estimate_text(model, across_sites.line("")), f"{across_sites.i2:.0%}"] if across_sites else ["", ""]
        lines.append([row.label, *(number(each, 9) for each in counts), estimate, p, *meta])
    pooled = estimate_heading(model) + (", pooled rows" if model.heterogeneity else "")
    headings = ["", "N", "Events", pooled, "p", "Meta-analysis of the sites' own fits", "I²"]
    figures = "; ".join(f"{name} {value}" for name, value in _figures(model).items())
    notes = [who_is_in(model), f"Outcome: {outcome_in_words(model)}.", f"{figures}." if figures else ""]
    if model.tests:
        notes.append("The p beside a variable's name tests all its rows together.")
    if not model.standard_errors:
        notes.append(f"There are no intervals: {model.no_inference_reason}.")
    if model.options.formula:
        notes.append(f"Formula: {model.options.formula}")
    return PaperTable(caption, headings, lines, " ".join(filter(None, notes))).without_empty_columns()


def outcome_in_words(model: ModelFile) -> str:
    outcome = model.derived.get(model.target)
    label = label_of(model, model.target)
    if outcome and model.loss.outcome.is_timed and label == model.target:
        return f"time to {label_of(model, outcome.columns[0])}"
    return f"{label} = {outcome.labels[0]}" if outcome and outcome.op == "event" and outcome.labels else label


def _figures(model: ModelFile) -> dict[str, str]:
    """Those of the whole model, by name."""
    figures = {name.capitalize(): number(value, 3) for name, value in model.extra_parameters.items()}
    if model.inference and model.inference.r2 is not None:
        figures["R²"] = f"{model.inference.r2:.3f}"
    if glm := model.glm:
        auc = "" if glm.auc is None else f"{glm.auc:.3f}"
        figures["Events"] = number(glm.events, 9)
        if not model.imputation:  # there they are of the first completed table alone
            figures |= {"AIC": number(glm.aic, 6), "AUC": auc}
    if random := model.random_effects:
        slopes = (f"{name} {number(sd, 3)}" for name, sd in random.sd.items() if name != INTERCEPT)
        figures |= {
            "Random effects by": random.groups_in_words,
            "SD of intercepts": number(random.sd.get(INTERCEPT), 3),
            "SD of slopes": ", ".join(slopes),
            "ICC": number(random.icc, 3),
        }
    return {name: text for name, text in (figures | model.paper_figures()).items() if text}


def models_table(caption: str, models: Mapping[str, ModelFile]) -> PaperTable:
    columns = []
    for model in models.values():
        above = {"Outcome": outcome_in_words(model), "Estimate": model.ratio or "coefficient"}
        above["Propensity weights"] = ESTIMANDS[model.balance.estimand] if model.balance else ""
        rows = {"Rows": f"{'about ' if model.privacy else ''}{model.rows:,}", "Sites": f"{len(sites_in(model)):,}"}
        # Two models may have different reference levels, so a level's row is the same with or without a term.
        estimates = {replace(row, term=None) if row.level else row: text for row, text in _estimates(model).items()}
        columns.append((above, estimates, rows | _figures(model)))
    heads, bodies, feet = zip(*columns, strict=True)
    found = list(dict.fromkeys(row for each in bodies for row in each))
    variables = list(dict.fromkeys(row.variable for row in found))
    found.sort(key=lambda row: (row.variable != INTERCEPT, variables.index(row.variable)))
    lines = [
        *([name, *(each[name] for each in heads)] for name in heads[0] if any(each[name] for each in heads)),
        *([row.label, *(each.get(row, "") for each in bodies)] for row in found),
        *([name, *(each.get(name, "") for each in feet)] for name in dict.fromkeys(n for each in feet for n in each)),
    ]
    return PaperTable(caption, ["", *models], lines, _side_by_side_footnote(models))


def _side_by_side_footnote(models: Mapping[str, ModelFile]) -> str:
    notes = []
    if any(model.standard_errors for model in models.values()):
        notes.append("In brackets are 95% confidence intervals.")
    if any(model.heterogeneity for model in models.values()):
        notes.append("These are the fits of the pooled rows, not the meta-analyses.")
    alike: dict[str, list[str]] = {}
    for name, model in models.items():
        alike.setdefault(who_is_in(model), []).append(name)
    notes += [f"In {', '.join(names)}: {who}" if len(alike) > 1 else who for who, names in alike.items()]
    return " ".join(notes)
