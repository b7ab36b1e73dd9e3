"""The name under which a ledger files what an approved study has spent.

Version 0.1 took it from the options of each job, and the ledger keeps only the digest. Another name would renew the
allowance. So this holds that version's defaults, and must give the same digest for the same file for ever.
"""

import hashlib
import json
from typing import Any

from silofit_common.fields import by_column, declared_levels, ranges, recodings
from silofit_common.formula.expressions import parse_condition
from silofit_common.formula.formula import Formula, parse_formula
from silofit_common.formula.tree import Expr
from silofit_common.formula.variables import Variable
from silofit_common.migrations.jobs import options_in_0_1
from silofit_common.names import key, plain_level, tidy
from silofit_common.spec.meaning import STAND_INS_FOR_A_DOT
from silofit_common.spec.models import likelihood_of
from silofit_common.spec.options import Options
from silofit_common.spec.strategies import EXACT
from silofit_common.spec.study import Study

_DEFAULTS: dict[str, Any] = {
    "features": None, "formula": None, "where": None, "weights": None, "complete": [], "describe": None, "by": None,
    "categorical": [], "reference": [], "na": [], "recode": [], "keep_case": [], "missing": "drop", "imputations": 20,
    "no_intercept": False, "scaling": "standard", "loss": "mse", "delta": "auto", "quantile": 0.5, "family": "gaussian",
    "link": "auto", "l1": 0.0, "l2": 0.0, "strategy": "fedavg", "rounds": 100, "target_loss": None, "patience": None,
    "fraction": 1.0, "sampling": "auto", "local_epochs": 5, "batch_size": 32, "lr": "auto", "lr_decay": None, "mu": 0.1,
    "server_lr": "auto", "momentum": "auto", "aggregate": "mean", "trim": 0.2, "init": None, "test_fraction": 0.0,
    "seed": 0, "min_sites": None, "skip_refusing_sites": False, "secure": "auto", "epsilon": None, "dp_delta": 1e-6,
    "bounds": [], "levels": [], "errors": "classical", "cluster": None, "site_effects": False, "by_site": False,
    "cv": None, "mode": "horizontal", "id_column": None, "party_id": [], "match_ids": "strict", "source": None,
    "target": None,
}  # fmt: skip
_LATER_DEFAULTS = {"errors": "auto"}
_UNORDERED = ("features", "categorical", "describe", "keep_case")
_NAMES = ("target", "weights", "cluster", "by", "id_column")


def allowance_name(study: Study) -> str:
    digests = " ".join(sorted(_digest(options_in_0_1(job)) for job in study.analyses.values()))
    return hashlib.sha256(digests.encode()).hexdigest()


def _digest(options: Options) -> str:
    written = options.model_dump(mode="json", include=set(_DEFAULTS), exclude_unset=True)
    given = {
        name: value
        for name, value in written.items()
        if value not in (_DEFAULTS[name], _LATER_DEFAULTS.get(name, _DEFAULTS[name]))
    }
    given |= {name: sorted(map(key, given[name])) for name in _UNORDERED if name in given}
    given |= {name: key(given[name]) for name in _NAMES if name in given}
    for name in ("na", "reference"):
        given[name] = sorted((column, sorted(values)) for column, values in by_column(getattr(options, name)).items())
    likelihood = likelihood_of(options)
    given |= {
        "formula": _formula(parse_formula(options.formula, STAND_INS_FOR_A_DOT) if options.formula else None),
        "where": _tree(parse_condition(options.where) if options.where else None),
        "complete": sorted(
            {json.dumps(_formula(parse_formula(text, STAND_INS_FOR_A_DOT))) for text in options.complete}
        ),
        "recode": recodings(options.recode),
        "init": options.init and options.init == "random",
        "link": likelihood.row_loss().kind,
        "bounds": ranges(options.bounds),
        "levels": declared_levels(options.levels),
        "epsilon": options.epsilon and round(options.epsilon, 9),
    }
    if options.formula or options.describe:
        strategy = given.get("strategy", _DEFAULTS["strategy"])
        given |= {"target": None, "strategy": strategy == EXACT or bool(options.describe) or strategy}
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()


def _tree(tree: Expr | None) -> str:
    if tree is None:
        return ""
    parts = [_tree(each) for each in tree.args]
    labels = [tidy(plain_level(each)) for each in tree.labels]
    text = key(tree.text) if tree.op == "column" else "" if tree.op in ("is", "%in%") else tree.text
    if tree.op in ("+", "*", "&", "|", "is", "%in%"):
        parts = sorted(parts)
        labels = sorted(labels)
    return f"{tree.op}{json.dumps([text, tree.numbers, labels])}({','.join(parts)})"


def _variable(each: Variable) -> str:
    reference = each.reference if each.reference_place is None else str(each.reference_place)
    return repr((_tree(each.tree), each.is_factor, reference, each.shape, each.scale))


def _formula(formula: Formula | None) -> object:
    if formula is None:
        return None
    terms = sorted(sorted(map(_variable, term)) for term in formula.terms)
    named = formula.has_dot and sorted(map(key, formula.columns))
    parts = formula.intercept, _tree(formula.offset), named, _formula(formula.random), key(formula.group)
    return _variable(formula.response), terms, *parts
