"""What an analysis means, whatever its spacing, its order, the letter case of its columns and how it was written."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from silofit_common.design.selection import Cleaning, Public
from silofit_common.fields import by_column, recodings
from silofit_common.formula.formula import Formula
from silofit_common.formula.tree import Expr
from silofit_common.formula.variables import Variable
from silofit_common.names import key, level_key
from silofit_common.packet import Packet
from silofit_common.spec.analyses import Analysis


def tree_meaning(tree: Expr | None) -> str:
    if tree is None:
        return ""
    parts = [tree_meaning(each) for each in tree.args]
    labels = [level_key(each, cased=True) for each in tree.labels]
    text = key(tree.text) if tree.op == "column" else "" if tree.op in ("is", "%in%") else tree.text
    if tree.op in ("+", "*", "&", "|", "is", "%in%"):
        parts = sorted(parts)
        labels = sorted(labels)
    return f"{tree.op}{json.dumps([text, tree.numbers, labels])}({','.join(parts)})"


def _variable(each: Variable) -> str:
    reference = each.reference_place or each.reference
    return repr((tree_meaning(each.tree), each.is_factor, reference, each.shape, each.scale))


def formula_meaning(formula: Formula | None) -> object:
    if formula is None:
        return None
    terms = sorted(sorted(map(_variable, term)) for term in formula.terms)
    named = formula.has_dot and sorted(map(key, formula.columns))  # what it takes away from the dot
    parts = formula.intercept, tree_meaning(formula.offset), named, formula_meaning(formula.random), key(formula.group)
    timed = list(map(_variable, formula.times)), sorted(map(_variable, formula.strata))
    return _variable(formula.response), terms, *parts, *timed


# Any two columns will do, to tell what a formula does with its dot.
STAND_INS_FOR_A_DOT = ("(one column)", "(another)")
# `checks_dispersion` follows from `errors`, and only adds a sum that --errors hc1 would ask for. `is_stock_mean` shows
# in the requests, which an approval binds one by one.
_NOT_IN_THE_MEANING = ("round_timeout", "backend", "checks_dispersion", "is_stock_mean")
# A stored approval is filed under its digest, which these must leave as it is for a study that does not use them.
_ONLY_IF_GIVEN = (
    "event", "censored", "treated", "evaluate_every", "availability", "local", "competing", "correlation", "rows_of",
    "periods", "univariable", "horizon",
)  # fmt: skip


def meaning_of(analysis: Analysis) -> str:
    """A digest of every field, so a field that is added later counts too. Equal analyses ask a site for the same."""
    return hashlib.sha256(json.dumps([analysis.title, _meaning(analysis)], sort_keys=True).encode()).hexdigest()


def _meaning(value: Any) -> Any:
    match value:
        case Expr():
            return tree_meaning(value)
        case Variable():
            return _variable(value)
        case Formula():
            return formula_meaning(replace(value.with_dot(STAND_INS_FOR_A_DOT), intercept=True))
        case Cleaning():
            codes = {column: sorted(each) for column, each in by_column(value.na).items()}
            return codes, recodings(value.recode), _meaning(value.keep_case), _meaning(value.codes)
        case Public():
            return value.model_dump(mode="json")
        case Packet():
            return type(value).__name__, _meaning(dict(value))
        case dict():
            absent = [name for name in _ONLY_IF_GIVEN if value.get(name) is None]
            return {name: _meaning(each) for name, each in value.items() if name not in (*_NOT_IN_THE_MEANING, *absent)}
        case tuple():
            return sorted({json.dumps(_meaning(each), sort_keys=True) for each in value})
        case str():
            return key(value)
        case float():
            return f"{value:.9g}"
    if is_dataclass(value):
        return _meaning({each.name: getattr(value, each.name) for each in fields(value)})
    return value


def study_id(analyses: Iterable[Analysis]) -> str:
    """The fingerprint on an approval sheet. It is the same for every spelling and order of the same analyses."""
    return hashlib.sha256(" ".join(sorted(set(map(meaning_of, analyses)))).encode()).hexdigest()[:16]
