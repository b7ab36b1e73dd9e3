"""What a job means, whatever its spacing, its order and the letter case of its columns."""

import hashlib
import json

from silofit_common.formula.formula import Formula
from silofit_common.formula.tree import Expr
from silofit_common.formula.variables import Variable
from silofit_common.job import Job, by_column, ranges, recodings
from silofit_common.names import key, level_key

_UNORDERED = ("features", "categorical", "describe", "keep_case")
_NAMES = ("target", "weights", "cluster", "by", "id_column")
_OF_THE_SERVER = {"round_timeout", "backend"}  # these change nothing that a site releases


def tree_meaning(tree: Expr | None) -> str:
    if tree is None:
        return ""
    parts = [tree_meaning(each) for each in tree.args]
    labels = [level_key(each, cased=True) for each in tree.labels]
    text = key(tree.text) if tree.op == "column" else tree.text
    if tree.op in ("+", "*", "&", "|", "is", "%in%"):
        parts, labels = sorted(parts), sorted(labels)
    return f"{tree.op}{json.dumps([text, tree.numbers, labels])}({','.join(parts)})"


def _variable(each: Variable) -> str:
    return repr((tree_meaning(each.tree), each.is_factor, each.reference, each.shape, each.scale))


def _formula(formula: Formula | None) -> object:
    if formula is None:
        return None
    terms = sorted(sorted(map(_variable, term)) for term in formula.terms)
    named = formula.has_dot and sorted(map(key, formula.columns))  # what it takes away from the dot
    parts = formula.intercept, tree_meaning(formula.offset), named, _formula(formula.random), key(formula.group)
    return _variable(formula.response), terms, *parts


def meaning_of(job: Job) -> str:
    """A digest. Two jobs with the same one ask a site for the same."""
    dot = ("(one column)", "(another)")
    options = job.model_dump(mode="json", exclude_defaults=True, exclude=_OF_THE_SERVER)
    options |= {name: sorted(map(key, options[name])) for name in _UNORDERED if name in options}
    options |= {name: key(options[name]) for name in _NAMES if name in options}
    options |= {
        name: sorted((c, sorted(v)) for c, v in by_column(getattr(job, name)).items()) for name in ("na", "reference")
    }
    options |= {
        "formula": _formula(job.parsed(dot)),
        "where": tree_meaning(job.condition),
        "complete": sorted({json.dumps(_formula(each)) for each in job.completed(dot)}),
        "recode": recodings(job.recode),
        "init": job.init and job.init == "random",
        "link": job.loss_name,
        "bounds": ranges(job.bounds),
        "levels": job.declared_levels,
        "epsilon": job.epsilon and round(job.epsilon, 9),
    }
    if job.formula or job.describe:
        options |= {"target": None, "strategy": job.exact or job.strategy}
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()
