"""A row's design in SQL, and whether it can be scored. It follows `terms_of` in `predict/prediction.py`."""

from dataclasses import dataclass

from silofit.predict.sql.arithmetic import Arithmetic, Value, truth
from silofit.predict.sql.steps import Steps
from silofit.predict.sql.syntax import any_of, case, number, refusal
from silofit.predict.sql.trees import Trees, operation
from silofit_common.design.selection import OFFSET
from silofit_common.design.terms import Term
from silofit_common.formula.tree import Expr, column_named
from silofit_common.limits import LARGEST_MAGNITUDE
from silofit_common.results.model import ModelFile
from silofit_common.results.stored_design import plan_of
from silofit_common.results.terms import term_of

# A smaller feature counts as 0, so that its products need no guard. A column that can be fitted reaches 1e-22.
_NEGLIGIBLE = 1e-60


@dataclass(frozen=True)
class Design:
    columns: list[Value]  # one for each term, and then any offset
    cannot_be_scored: str


def design_of(steps: Steps, model: ModelFile) -> Design:
    maths = Arithmetic(steps)
    trees = Trees(steps, model)
    plan = plan_of(model)
    selection = plan.selection
    fills = selection.missing == "mean"
    features: dict[str, Value] = {}
    faults = []
    for name in (*selection.features, *selection.trees.keys() & {OFFSET}):
        tree = selection.trees.get(name)
        if name in plan.levels:
            levels = plan.levels[name]
            place = trees.place(tree, levels) if tree else trees.place_of_cell(trees.cell(name), levels)
            features[name] = Value(place)
            faults.append(f"{place} = 0")
        else:
            features[name] = _within_range(maths, trees.numbers(tree or column_named(name)))
        has_no_value = f"{features[name].sql} IS NULL"
        if fills and name != OFFSET:  # a mean stands in for a missing cell, and not for log(0)
            gaps = any_of(trees.cell(column).is_missing for column in selection.sources_of(name))
            has_no_value = f"({has_no_value} AND NOT {gaps})"
        faults.append(has_no_value)

    def value_of(term: Term) -> Value:
        if not term.is_plain and type(term).expression is Term.expression:
            raise refusal(f"its term {term.name} is of the kind '{term.kind}', which gives no expression")
        reads = [
            features[name] if level is None else truth(f"{features[name].sql} = {plan.levels[name].index(level) + 1}")
            for name, level in term.reads
        ]
        return _written(maths, term.expression(lambda read: column_named(str(term.reads.index(read)))), reads)

    columns = [value_of(term) for term in plan.terms]
    if fills:
        columns = [_filled(each, record.mean) for each, record in zip(columns, model.terms.values(), strict=True)]
    for term in map(term_of, model.empty_cells.values()):
        if all(name in features and level in (None, *plan.levels.get(name, ())) for name, level in term.reads):
            faults.append(f"{value_of(term).sql} <> 0")
    offset = [features[OFFSET]] if OFFSET in features else []
    return Design([*columns, *offset], steps.name("unscored", any_of([*faults, *trees.unreadable])))


def _within_range(maths: Arithmetic, value: Value) -> Value:
    x = maths.named(value).sql
    arms = [(f"abs({x}) < {_NEGLIGIBLE}", "0"), (f"abs({x}) <= {LARGEST_MAGNITUDE}", x)]
    return maths.named(Value(case(arms), max(value.least, _NEGLIGIBLE), min(value.most, LARGEST_MAGNITUDE)))


def _written(maths: Arithmetic, tree: Expr, reads: list[Value]) -> Value:
    """Return the value of a term's tree, in which each column's name is a place among the reads."""
    if tree.op == "column":
        return reads[int(tree.text)]
    return operation(maths, tree, [_written(maths, each, reads) for each in tree.args])


def _filled(value: Value, mean: float) -> Value:
    size = abs(mean) or 1.0
    return Value(f"COALESCE({value.sql}, {number(mean)})", min(value.least, size), max(value.most, size))
