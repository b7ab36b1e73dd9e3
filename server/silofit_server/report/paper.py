"""What every exhibit of a paper has: its form, its numbers and labels, and a sentence on who is in it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from silofit_common.formula.formula import parse_formula
from silofit_common.formula.tree import Expr
from silofit_common.formula.wording import condition_in_words
from silofit_common.names import counted, joined_by_and, key, level_order
from silofit_common.results.estimates import Coefficient
from silofit_common.results.result import Result
from silofit_common.spec.linking import formula_of
from silofit_common.text_table import TextTable

SUPPRESSED = "–"
NOT_ESTIMABLE = "not estimable"
INDENT = "  "
# A text, a name that is called or that names an argument, or else a column
_PART_OF_A_TERM = re.compile(r""""[^"]*"|'[^']*'|[\w.]+(?=\s*(?:\(|=(?!=)))|(?P<column>`[^`]+`|[\w.]+)""")
POPULATIONS = {
    "ate": "everybody (ATE)",
    "att": "the treated (ATT)",
    "overlap": "those who could have had either treatment (overlap weights)",
    "matching": "those whom matching in pairs would keep (matching weights)",
}


@dataclass(frozen=True)
class Exhibit:
    """One finding as a reader meets it: a table for the paper, its figures, and its lines as a CSV file."""

    table: TextTable
    figures: dict[str, str] = field(default_factory=dict)  # SVG text, by file name
    sheets: dict[str, list[list[Any]]] = field(default_factory=dict)  # lines with their headings, by file name


def _decimals(size: float, digits: int) -> int:
    """Return enough decimals to show that many digits of a number of this size."""
    return max(digits - 1 - math.floor(math.log10(size)), 0) if 0 < size < math.inf else 2


def _with_decimals(values: Sequence[float], decimals: int) -> list[str]:
    return [f"{each:.3g}" if decimals > 7 or abs(each) > 1e12 else f"{each:z,.{decimals}f}" for each in values]


def fixed(values: Sequence[float], size: float, digits: int = 2) -> list[str]:
    """Spell the values with the same decimals, enough for that many digits of `size`."""
    return _with_decimals(values, _decimals(size, digits))


def with_interval(line: Coefficient | None, is_ratio: bool = False) -> str:
    """Spell an estimate and its interval, to digits that follow its width. A ratio has two decimals or more."""
    if line is None:
        return NOT_ESTIMABLE
    estimate = line.estimate
    if line.low is None or line.high is None:
        return fixed([estimate], abs(estimate), 3)[0]
    low, high = line.low, line.high
    decimals = _decimals(high - low, 2 if is_ratio else 3)
    if is_ratio:
        decimals = max(decimals, _decimals(max(estimate, 1.0), 3), _decimals(max(low, estimate / 100), 1))
    return "{} ({} to {})".format(*_with_decimals([estimate, low, high], decimals))


def given_label(result: Result, name: str) -> str | None:
    labels = {key(column).replace(" ", ""): label for column, label in result.labels.items()}
    return labels.get(key(name).replace(" ", ""))


def label_of(result: Result, name: str) -> str:
    """Return the name to print for a column, or for a term such as log(age). I(age > 65) loses its brackets."""
    for wrapper in ("factor(", "I("):
        if name.startswith(wrapper) and name.endswith(")") and given_label(result, name) is None:
            name = name[len(wrapper) : -1].partition(", l")[0]  # before its levels and labels
    if (own := given_label(result, name)) is not None:
        return own

    def labelled(part: re.Match[str]) -> str:
        label = given_label(result, part["column"].strip("`")) if part["column"] else None
        return part[0] if label is None else with_unit_in_brackets(label)

    is_a_column = key(name) in map(key, getattr(result, "column_schema", ()))
    return _PART_OF_A_TERM.sub(labelled, name) if re.search(r"[(<>=!*/^+-]", name) and not is_a_column else name


def with_unit_in_brackets(label: str) -> str:
    """Return a label such as "Age, years" in a form that can stand among commas and inside brackets."""
    return re.sub(r", ([^,()]+)$", r" (\1)", label)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def sites_in(result: Result) -> list[str]:
    return sorted(
        (name for name, site in result.sites.items() if site.may_have_rows or result.privacy), key=level_order
    )


def who_is_in(result: Result) -> str:
    """Return sentences on the result's people or rows, its sites, and who was left out."""
    sites = sites_in(result)
    condition = f" with {result.options.where}" if result.options.where else ""
    return (
        f"{_how_many(result)}{condition}, from {counted(len(sites), 'site')}: {joined_by_and(sites)}."
        f"{who_is_not_in(result)}{_who_is_incomplete(result)}{_whom_the_weights_stand_for(result)}"
    )


def _how_many(result: Result) -> str:
    if result.privacy:
        return f"N is about {result.rows:,}"
    if result.people not in (None, result.rows):
        return f"N = {result.people:,} people, in {result.rows:,} rows"
    return f"N = {result.rows:,}{' rows' * counts_rows(result)}"


def counts_rows(result: Result) -> bool:
    """Return whether a person may have several rows, and the result cannot count people."""
    options = result.options
    formula = parse_formula(formula_of(options)) if not options.describe else None
    groups = [options.cluster or "site", formula.group or "site"] if formula else []
    is_grouped = any(key(each) != "site" for each in groups)
    return result.people is None and formula is not None and (is_grouped or bool(formula.times))


def _who_is_incomplete(result: Result) -> str:
    sites = result.sites.values()
    dropped = sum(site.dropped for site in sites)
    if pooled := getattr(result, "flow", {}).get("dropped"):
        return f" Left out for a missing or undefined value: {counted(pooled, 'row')}."
    if not dropped or any(site.unmatched for site in sites):
        return ""
    about = "about " * any(site.least > 1 for site in sites)
    return f" Left out for a missing or undefined value: {about}{counted(dropped, 'row')}."


def _whom_the_weights_stand_for(result: Result) -> str:
    if not (balance := result.balance):
        return ""
    treated = f" The treated are those with {in_words(result, balance.treated)}." if balance.treated else ""
    source = f"the model '{result.options.propensity}' of {label_of(result, balance.treatment)}"
    return f" Propensity weights from {source} make the groups stand for {POPULATIONS[balance.estimand]}.{treated}"


def in_words(result: Result, condition: Expr) -> str:
    return condition_in_words(condition, lambda column: label_of(result, column))


def censoring_sentence(other_endings: Sequence[str]) -> str:
    if not other_endings:
        return "Follow-up that ended in any other way is censored."
    return f"Follow-up that ended in any other way is censored, {joined_by_and(other_endings)} included."


def who_is_not_in(result: Result) -> str:
    """Return sentences on the sites that are not in the result. Each begins with a space."""
    empty = [name for name in result.sites if name not in sites_in(result)]
    reasons = {"the site's policy refused it": result.refused, "no row there could be used": empty}
    return "".join(f" Not included: {joined_by_and(sites)}, because {why}." for why, sites in reasons.items() if sites)
