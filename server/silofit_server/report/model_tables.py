"""A model's table for a paper, with labels and reference rows, and several models side by side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from silofit_common.design.plan import INTERCEPT
from silofit_common.design.selection import OFFSET
from silofit_common.design.terms import Term
from silofit_common.figures import number, p_value
from silofit_common.formula.formula import parse_formula
from silofit_common.names import counted, find_level, joined_by_and
from silofit_common.results.estimates import Coefficient, JointTest
from silofit_common.results.exposure import as_ratio
from silofit_common.results.inference import Inference
from silofit_common.results.model import ModelFile
from silofit_common.results.multinomial import MultinomialModel
from silofit_common.results.terms import term_of
from silofit_common.spec.linking import formula_of
from silofit_common.text_table import TextTable
from silofit_server.report.paper import (
    INDENT,
    NOT_ESTIMABLE,
    capitalised,
    censoring_sentence,
    counts_rows,
    given_label,
    in_words,
    label_of,
    sites_in,
    who_is_in,
    with_interval,
)
from silofit_server.report.sentences import ERROR_NAMES

REFERENCE = "reference"
ESTIMANDS = {"ate": "ATE", "att": "ATT", "overlap": "overlap", "matching": "matching"}
SEE_THE_FIGURE = "see the figure"


@dataclass(frozen=True)
class Row:
    label: str
    variable: str  # the term of the formula that it belongs to
    term: str | None = None  # that has its coefficient. A heading and a reference level have none
    level: str | None = None  # of a category by itself
    is_curve: bool = False  # it is shown by its figure and its tests
    bend_of: str | None = None  # the number, if the row holds the test of its curve against a straight line

    @property
    def is_heading(self) -> bool:
        return self.term is None and self.level is None and self.bend_of is None


def variables_of(model: ModelFile) -> dict[str, list[str]]:
    """Return the coefficients of each term of the formula."""
    group_of = {name: group for group, names in model.groups.items() for name in names}
    found: dict[str, list[str]] = {}
    for name, record in model.terms.items():
        features = ":".join(column for column, _ in term_of(record).reads)
        found.setdefault(group_of.get(name, features), []).append(name)
    return found


def variable_label(model: ModelFile, term: Term) -> str:
    """Return the label of the variable that has this term."""
    names = (label_of(model, each.reads[0][0]) + (" (curve)" if each.curve_of else "") for each in term.factors)
    return " × ".join(names)


def _rows(model: ModelFile, has_figures: bool = True) -> Iterator[Row]:
    """Yield the table's rows. The intercept of a model of ratios is no ratio, so it has none."""
    bends = model.non_linearity
    if model.has_intercept and not model.ratio:
        yield Row("Intercept", INTERCEPT, INTERCEPT)
    for variable, names in variables_of(model).items():
        terms = [term_of(model.terms[name]) for name in names]
        label = variable_label(model, terms[0])
        if has_figures and len(names) > 1 and any(each.curve_of for each in terms[0].factors):
            yield Row(label, variable, is_curve=True)
            if terms[0].curve_of in bends:
                yield Row(f"{INDENT}non-linearity", variable, bend_of=terms[0].curve_of)
            continue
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
    is_a_ratio = bool(model.ratio)
    return with_interval(line and (as_ratio(line) if is_a_ratio else line), is_a_ratio)


def _estimates(model: ModelFile, has_figures: bool = True) -> dict[Row, str]:
    lines = {line.term: line for line in model.coefficient_lines()}
    cells = {}
    for row in _rows(model, has_figures):
        if row.term is None:
            cells[row] = SEE_THE_FIGURE if row.is_curve else REFERENCE if row.level else ""
        else:
            cells[row] = estimate_text(model, lines[row.term]) if model.can_estimate(row.term) else NOT_ESTIMABLE
    return cells


def _test_in(model: ModelFile, row: Row) -> JointTest | None:
    """Return the test that a row has in place of a coefficient's."""
    if row.bend_of:
        return model.non_linearity[row.bend_of]
    return model.tests.get(row.variable) if row.is_heading else None


def _alone(model: ModelFile, row: Row) -> list[str]:
    """Return the row's estimate and its p in the model of its term alone."""
    alone = model.univariable
    if alone is None or alone.estimates.keys().isdisjoint(variables_of(model).get(row.variable, ())):
        return ["", ""]
    if row.term in alone.estimates:
        line = alone.line(row.term)
        return [estimate_text(model, line), p_value(line.p if line else None)]
    test = alone.tests.get(row.variable) if row.is_heading else None
    return [REFERENCE if row.level else "", p_value(test.p if test else None)]


def univariable_sheet(model: ModelFile) -> dict[str, list[list[Any]]]:
    if (alone := model.univariable) is None:
        return {}
    lines = (alone.line(term) or Coefficient(term, own[0]) for term, own in alone.estimates.items())
    headings = ["term", "estimate", "std.error", "statistic", "p.value", "conf.low", "conf.high"]
    return {"univariable.csv": [headings, *([r.term, r.estimate, r.error, r.t, r.p, r.low, r.high] for r in lines)]}


def estimate_name(model: ModelFile) -> str:
    """Return what the table's estimates are. With no intercept, those of a category are rates or odds themselves."""
    if not model.ratio:
        return "coefficient"
    if not (own := model.terms_without_reference):
        return model.ratio
    itself = model.ratio.removesuffix(" ratio")
    return itself if len(own) == len(model.terms) else f"{itself} or {model.ratio}"


def count_heading(model: ModelFile) -> str:
    return "Rows" if counts_rows(model) else "N"


def estimate_heading(model: ModelFile) -> str:
    return capitalised(estimate_name(model)) + (" (95% CI)" if model.standard_errors else "")


def model_table(caption: str, model: ModelFile) -> TextTable:
    untested = set(model.terms_without_reference)  # nobody asks whether a rate is 1
    p_values = {line.term: line.p for line in model.coefficient_lines() if line.term not in untested}
    tests = {name: test for name, test in model.tests.items() if untested.isdisjoint(model.groups.get(name, ()))}
    lines = []
    for row, estimate in _estimates(model).items():
        category = row.variable if row.term is None else model.terms[row.term].column if row.level else ""
        rows, events = model.level_counts.get(category, {}).get(row.level or "", (None, None))
        counts = model.level_people.get(category, {}).get(row.level or "", rows), events
        test = _test_in(model, row) if row.bend_of or row.variable in tests else None
        p = p_value(test.p if test else p_values.get(row.term or ""))
        across_sites = model.heterogeneity.get(row.term or "")
        meta = [estimate_text(model, across_sites.line("")), f"{across_sites.i2:.0%}"] if across_sites else ["", ""]
        lines.append([row.label, *(number(each, 9) for each in counts), *_alone(model, row), estimate, p, *meta])
    pooled = estimate_heading(model) + (", pooled rows" if model.heterogeneity else "")
    pooled += ", adjusted" * bool(model.univariable)
    alone = [f"{estimate_heading(model)}, univariable", "p"]
    headings = ["", count_heading(model), "Events", *alone, pooled, "p", "Meta-analysis of the sites' own fits", "I²"]
    figures = "; ".join(f"{name} {value}" for name, value in _figures(model).items())
    notes = [who_is_in(model), outcome_sentence(model), *_comparisons(model), *model.explanations()]
    notes.append(f"{figures}." if figures else "")
    if model.balance:
        notes.append("Counts and times are without the weights.")
    if model.inference and model.inference.kind != "classical":
        notes.append(f"Standard errors are {errors_in_words(model, model.inference)}.")
    if model.univariable:
        notes.append("A univariable estimate is from the model of that term alone, on the same rows.")
    if tests:
        notes.append("The p beside a variable's name tests all its rows together.")
    notes += _closing_notes(model)
    return TextTable(headings, lines, caption, " ".join(filter(None, notes))).without_empty_columns()


def _closing_notes(model: ModelFile) -> list[str]:
    notes = []
    if not model.standard_errors:
        notes.append(f"There are no intervals: {model.no_inference_reason}.")
    if model.options.formula:
        notes.append(f"The formula is {model.options.formula}.")
    return notes


def table_of_classes(caption: str, model: MultinomialModel) -> TextTable:
    """Return a table with a column of estimates for each class, and a test of each variable over all of them."""
    columns = {level: _estimates(each, has_figures=False) for level, each in model.comparisons().items()}
    lines = []
    for row in _rows(model, has_figures=False):
        category = row.variable if row.term is None else model.terms[row.term].column if row.level else ""
        count = model.level_counts.get(category, {}).get(row.level or "", (None, None))[0]
        test = None if row.label.startswith(INDENT) else _test_of(model, row.variable)
        lines.append(
            [row.label, number(count, 9), *(each[row] for each in columns.values()), p_value(test.p if test else None)]
        )
    headings = ["", count_heading(model), *(f"{level}: {estimate_heading(model)}" for level in columns), "p"]
    figures = "; ".join(f"{name} {value}" for name, value in _figures(model).items())
    notes = [who_is_in(model), outcome_sentence(model), *model.explanations(), *_comparisons(model), f"{figures}."]
    if model.tests:
        notes.append("A p tests all of a variable's coefficients together, in every class.")
    notes += _closing_notes(model)
    return TextTable(headings, lines, caption, " ".join(filter(None, notes))).without_empty_columns()


def _test_of(model: ModelFile, variable: str) -> JointTest | None:
    """Return the test of a variable, which is filed under its coefficient's name if it has only one term."""
    return model.tests.get(variable) or model.tests.get(variables_of(model).get(variable, [""])[0])


def outcome_in_words(model: ModelFile) -> str:
    """Return words such as "time to status = died". A label that is given for the whole outcome stands as it is."""
    if model.loss.outcome.is_timed:
        return given_label(model, model.target) or f"time to {in_words(model, model.event)}"
    has_levels = model.target in model.derived and (model.options.event or model.derived[model.target].op == "event")
    return in_words(model, model.event) if has_levels else label_of(model, model.target)


def time_label(model: ModelFile) -> str:
    return label_of(model, parse_formula(formula_of(model.options)).times[-1].name)


def levels_of_the_event(model: ModelFile) -> str:
    """Return, for an event such as status != "censored", an aside with the levels that it takes in."""
    excluded = model.event.args[0] if model.event.op == "!" else None
    if excluded is None or excluded.op not in ("is", "%in%") or excluded.args[0].text not in model.column_schema:
        return ""
    levels = model.column_schema[excluded.args[0].text].levels
    others = [level for level in levels if not find_level(level, excluded.labels)]
    return f" (which takes in {joined_by_and(others)})" if others else ""


def outcome_sentence(model: ModelFile) -> str:
    if not model.has_event:
        return f"Outcome: {outcome_in_words(model)}."
    event = f"The event is {in_words(model, model.event)}{levels_of_the_event(model)}"
    if model.loss.outcome.is_timed:
        competing = f" It competes with {joined_by_and(model.competing_levels)}." if model.competing_levels else ""
        censoring = censoring_sentence(getattr(model, "other_endings", ()))
        return f"{event}, and time is {time_label(model)}.{competing} {censoring}"
    return f"{event}, against {model.outcome_words[0]}." if model.outcome_words else f"{event}."


def adjustment_sentence(model: ModelFile, exposure: str) -> str:
    features = dict.fromkeys(column for record in model.terms.values() for column, _ in term_of(record).reads)
    curved = {each.curve_of for record in model.terms.values() for each in term_of(record).factors}
    others = [label_of(model, each) + " (as a curve)" * (each in curved) for each in features if each != exposure]
    return f"The model adjusts for {'; '.join(others)}." if others else "The model has no other term."


def _comparisons(model: ModelFile) -> Iterator[str]:
    """Yield sentences on what each estimate is compared with."""
    if own := model.terms_without_reference:
        per = f" for each unit of the offset's exposure, {model.derived[OFFSET]}" if OFFSET in model.derived else ""
        others = ", with the other terms at 0" * (len(own) < len(model.terms))
        category = label_of(model, model.terms[own[0]].column)
        itself = str(model.ratio).removesuffix(" ratio")
        yield f"With no intercept, each level of {category} has its own {itself}{per}{others}."
    if len(own) == len(model.terms):
        return
    given = ", given the other terms" * (len(variables_of(model)) > 1)
    comparisons = ["compares a level with its reference"] * bool(model.levels)
    comparisons += ["is for one more unit of a number as it is written"] * any(
        term.level is None for term in model.terms.values()
    )
    yield f"Each {model.ratio or 'coefficient'} {', or '.join(comparisons)}{given}."
    terms = [term_of(record) for record in model.terms.values()]
    if any(len(term.factors) > 1 for term in terms):
        yield (
            "A term that is in an interaction (×) is given where its partner is 0 or at its reference, and the "
            f"interaction is the {'factor' if model.ratio else 'amount'} by which that changes."
        )
    if model.non_linearity:
        yield "The p for non-linearity tests a curve against a straight line."
    if isinstance(model, MultinomialModel) and any(factor.curve_of for term in terms for factor in term.factors):
        yield "The rows of a curve are its coefficients, and mean nothing one by one."


def errors_in_words(model: ModelFile, inference: Inference) -> str:
    kind = ERROR_NAMES.get(inference.kind, inference.kind)
    name = {"classical": "model-based", "hc1": "robust, of type HC1"}.get(inference.kind, kind)
    clusters = f" by {model.options.cluster}" if inference.clusters else ""
    freedom = ", with Satterthwaite's degrees of freedom" * bool(inference.freedom and inference.freedom.changes)
    if inference.clusters:
        freedom = f", with t tests on {counted(inference.clusters - 1, 'degree')} of freedom"
    return f"{name}{clusters}{freedom}"


def _figures(model: ModelFile) -> dict[str, str]:
    """Return the figures of the whole model, by name."""
    figures = {name.capitalize(): number(value, 3) for name, value in model.extra_parameters.items()}
    if model.inference and model.inference.r2 is not None:
        figures["R²"] = f"{model.inference.r2:.3f}"
    if glm := model.glm:
        auc = "" if glm.auc is None else f"{glm.auc:.3f}"
        figures["Events"] = number(glm.events, 9)
        if not model.imputation:  # there they are of the first completed table alone
            figures |= {"AIC": number(glm.aic, 6), "AUC": auc}
    if gee := model.gee:
        figures |= {"Clusters": f"{gee.clusters:,}", "Exchangeable correlation": number(gee.correlation, 3)}
    if random := model.random_effects:
        slopes = (f"{name} {number(sd, 3)}" for name, sd in random.sd.items() if name != INTERCEPT)
        figures |= {
            "Random effects by": random.groups_in_words,
            "SD of intercepts": number(random.sd.get(INTERCEPT), 3),
            "SD of slopes": ", ".join(slopes),
            "ICC": number(random.icc, 3),
        }
    return {name: text for name, text in (figures | model.paper_figures()).items() if text}


def models_table(caption: str, models: Mapping[str, ModelFile]) -> TextTable:
    models = {
        f"{name}: {level}" if level else name: each
        for name, model in models.items()
        for level, each in model.comparisons().items()
    }
    columns = []
    for model in models.values():
        above = {"Outcome": outcome_in_words(model), "Estimate": estimate_name(model)}
        above["Propensity weights"] = ESTIMANDS[model.balance.estimand] if model.balance else ""
        rows = {"People": f"{model.people:,}"} if model.people not in (None, model.rows) else {}
        rows |= {"Rows": f"{'about ' if model.privacy else ''}{model.rows:,}", "Sites": f"{len(sites_in(model)):,}"}
        # Two models may have different reference levels, so a level's row is the same with or without a term.
        estimates = {
            replace(row, term=None) if row.level else row: _p_of_a_curve(model, row) or text
            for row, text in _estimates(model, has_figures=model.options.family != "multinomial").items()
        }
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
    return TextTable(["", *models], lines, caption, _side_by_side_footnote(models))


def _p_of_a_curve(model: ModelFile, row: Row) -> str:
    test = _test_in(model, row) if row.is_curve or row.bend_of else None
    return f"p {'= ' * (test.p >= 0.001)}{p_value(test.p)}" if test else ""


def _side_by_side_footnote(models: Mapping[str, ModelFile]) -> str:
    notes = []
    if any(model.standard_errors for model in models.values()):
        notes.append("In brackets are 95% confidence intervals.")
    if any(model.heterogeneity for model in models.values()):
        notes.append("These are the fits of the pooled rows, not the meta-analyses.")
    notes.append(
        "An estimate compares a level with its reference, or is for one more unit of a number, given the other terms "
        "in its column."
    )
    alike: dict[str, list[str]] = {}
    for name, model in models.items():
        for sentence in (who_is_in(model), outcome_sentence(model), *model.explanations()[:1], *model.approximations):
            alike.setdefault(sentence, []).append(name)
    notes += [f"In {', '.join(names)}: {each}" if len(names) < len(models) else each for each, names in alike.items()]
    return " ".join(notes)
