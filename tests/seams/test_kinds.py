"""A new kind of analysis, result, outcome or likelihood needs a file and a registration, and no `if` elsewhere."""

import ast
import re
from typing import get_args

from silofit_common.design.outcome import Outcome
from silofit_common.likelihoods import LIKELIHOODS, LOSSES, families
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.likelihoods.loss import Loss
from silofit_common.results.loading import MODEL_KINDS
from silofit_common.results.result import Result
from silofit_common.spec.analyses import Analysis
from silofit_common.spec.options import Options
from silofit_common.spec.strategies import EXACT, STRATEGIES
from silofit_common.statistics.request import Request
from silofit_server.analyses.procedure import Procedure
from support.tables import ROOT

WHERE_NAMES_ARE_LOOKED_UP = ("/lookup.py", "/spec/parsing.py", "/spec/models.py", "/results/loading.py", "/migrations/")


def descendants(base):
    return [each for child in base.__subclasses__() for each in (child, *descendants(child))]


def spellings_of_kinds():
    import silofit_server.analyses.lookup  # noqa: F401

    registered = [registry[name] for registry in (LOSSES, LIKELIHOODS) for name in registry]
    bases = (Analysis, Result, Outcome, Loss, Likelihood, Request, Procedure)
    classes = {each.__name__ for each in [*registered, *(each for base in bases for each in descendants(base))]}
    names = {*LOSSES, *families(), *STRATEGIES, EXACT, *MODEL_KINDS, *get_args(Options.model_fields["mode"].annotation)}
    names |= {each.kind for each in descendants(Outcome)} - {"number"}  # which is also a type of column
    return classes | {"EXACT"}, names


def comparisons_in(tree):
    """The parts of the code that tell one thing from another."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.pattern):
            yield node
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass"):
            yield node.args[1]


def test_at_most_four_files_branch_on_a_kind_by_its_name_or_its_class():
    classes, names = spellings_of_kinds()
    branching = []
    for folder in ("silofit", "server", "client", "common"):
        for path in (ROOT / folder).rglob("*.py"):
            nodes = [node for test in comparisons_in(ast.parse(path.read_text())) for node in ast.walk(test)]
            by_name = any(isinstance(node, ast.Constant) and node.value in names for node in nodes)
            by_class = any(isinstance(node, ast.Name) and node.id in classes for node in nodes)
            if by_name or by_class:
                branching.append(path.as_posix())
    branching += [
        str(path) for path in (ROOT / "server").rglob("*.j2") if re.search(r"\.(mode|kind)\b", path.read_text())
    ]
    elsewhere = [path for path in branching if not any(place in path for place in WHERE_NAMES_ARE_LOOKED_UP)]
    assert len(elsewhere) < len(branching) and len(elsewhere) <= 4, elsewhere
