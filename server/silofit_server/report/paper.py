"""Tables for a paper: a description, and several models side by side."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from silofit_common.design.plan import INTERCEPT
from silofit_common.figures import exp, number
from silofit_common.names import key
from silofit_common.results.description import ALL, ROWS_VARIABLE, Description
from silofit_common.results.estimates import Coefficient
from silofit_common.results.model import ModelFile
from silofit_server.report.sentences import reference_levels

SUPPRESSED = "–"


@dataclass(frozen=True)
class PaperTable:
    caption: str
    headings: list[str]
    lines: list[list[str]]
    footnote: str = ""


def fixed(values: Sequence[float], size: float, digits: int = 2) -> list[str]:
    """With the same decimals, enough for that many digits of `size`."""
    places = max(digits - 1 - math.floor(math.log10(size)), 0) if 0 < size < math.inf else 2
    return [f"{each:.3g}" if places > 7 or abs(each) > 1e12 else f"{each:,.{places}f}" for each in values]


def description_table(caption: str, description: Description) -> PaperTable:
    values = {line[:4]: line.value for line in description.lines}
    groups = list(dict.fromkeys(line.group for line in description.lines))
    compared = any(line.statistic == "smd" for line in description.lines)
    lines = []

    def add(label: str, variable: str, level: str, statistics: Sequence[str], form: str, smd: bool = False) -> None:
        cells = []
        for group in groups:
            found = [value for each in statistics if (value := values.get((group, variable, level, each))) is not None]
            size = values.get((ALL, variable, "", "sd")) or values.get((group, variable, "", "sd")) or 1.0
            texts = fixed(found, size, 3) if statistics[:1] in (["mean"], ["median"]) else found
            cells.append(form.format(*texts) if len(found) == len(statistics) else SUPPRESSED)
        if compared:
            apart = values.get((ALL, variable, "", "smd")) if smd else None
            cells.append("" if apart is None else f"{apart:.3f}")
        lines.append([label, *cells])

    add("Rows", ROWS_VARIABLE, "", ["n"], "{:,.0f}")
    for name in list(dict.fromkeys(line.variable for line in description.lines))[1:]:
        label = description.labels.get(name, name)
        if (ALL, name, "", "mean") in values:
            add(f"{label}, mean (SD)", name, "", ["mean", "sd"], "{} ({})", smd=True)
            add("  median [Q1, Q3]", name, "", ["median", "q1", "q3"], "{} [{}, {}]")
        else:
            add(f"{label}, n (%)", name, "", [], "", smd=True)
            for level in dict.fromkeys(
                line.level for line in description.lines if line.variable == name and line.level
            ):
                add(f"  {level}", name, level, ["n", "percent"], "{:,.0f} ({:.1f})")
        if values[ALL, name, "", "missing"] != 0:
            add("  missing", name, "", ["missing"], "{:,.0f}")
    by = description.options.by
    notes = description.caveats
    if any(SUPPRESSED in line for line in lines):
        notes.insert(0, f"{SUPPRESSED} is suppressed, or has no rows.")
    if description.privacy:
        notes.append(f"Every figure has noise. {description.privacy.in_words()}")
    headings = ["", "All", *(group if key(by or "") == "site" else f"{by} = {group}" for group in groups[1:])]
    if compared:
        notes.append("SMD is the absolute standardised difference, averaged over the pairs of groups.")
        headings.append("SMD")
    return PaperTable(caption, headings, lines, " ".join(notes))


def _estimate(model: ModelFile, row: Coefficient) -> str:
    shown = exp if model.loss.ratio else float
    if row.low is None or row.high is None:
        return number(shown(row.estimate), 3)
    estimate, low, high = map(shown, (row.estimate, row.low, row.high))
    return "{} ({} to {})".format(
        *fixed([estimate, low, high], min(high - low, low) if shown is exp else high - low, 3 if shown is float else 2)
    )


def models_table(caption: str, models: Mapping[str, ModelFile]) -> PaperTable:
    cells = {
        name: {row.term: _estimate(model, row) for row in model.coefficient_lines()} for name, model in models.items()
    }
    terms = dict.fromkeys(term for each in cells.values() for term in each)
    facts: dict[str, Callable[[ModelFile], str]] = {
        "Outcome": lambda m: m.target,
        "Estimate": lambda m: m.loss.ratio or "coefficient",
        "Rows": lambda m: f"{'about ' if m.privacy else ''}{m.rows:,}",
        "Sites": lambda m: f"{sum(site.rows > 0 or bool(m.privacy) for site in m.sites.values()):,}",
        **{
            name.capitalize(): partial(_extra_parameter, name)
            for model in models.values()
            for name in model.extra_parameters
        },
        "Events": lambda m: number(m.glm.events if m.glm else None, 9),
        "R²": lambda m: number(m.inference.r2 if m.inference else None, 3),
        "AIC": lambda m: number(m.glm.aic if m.glm else None, 6),
        "AUC": lambda m: number(m.glm.auc if m.glm else None, 3),
        "Random effects by": lambda m: m.random_effects.groups_in_words if m.random_effects else "",
        "SD of intercepts": lambda m: number(m.random_effects.sd.get(INTERCEPT) if m.random_effects else None, 3),
        "SD of slopes": lambda m: "; ".join(
            f"{name} {number(sd, 3)}"
            for name, sd in (m.random_effects.sd if m.random_effects else {}).items()
            if name != INTERCEPT
        ),
        "ICC": lambda m: number(m.random_effects.icc if m.random_effects else None, 3),
    }
    for label in dict.fromkeys(label for model in models.values() for label in model.paper_figures()):
        facts[label] = partial(_own_figure, label, facts.get(label))
    lines = [[term, *(each.get(term, "") for each in cells.values())] for term in terms]
    below = [[label, *map(of, models.values())] for label, of in facts.items()]
    references = dict.fromkeys(name for model in models.values() for name in reference_levels(model))
    footnote = "In brackets are 95% confidence intervals." + (
        f" Reference levels: {', '.join(references)}." if references else ""
    )
    return PaperTable(
        caption, ["", *models], [*below[:2], *lines, *(line for line in below[2:] if any(line[1:]))], footnote
    )


def _extra_parameter(name: str, model: ModelFile) -> str:
    return number(model.extra_parameters.get(name), 3)


def _own_figure(label: str, otherwise: Callable[[ModelFile], str] | None, model: ModelFile) -> str:
    return model.paper_figures().get(label, otherwise(model) if otherwise else "")
