"""Between the terms of a plan and those of a model file."""

from collections.abc import Collection

import numpy as np

from silofit_common.arrays import Flags
from silofit_common.design.plan import Cleaning, Plan, Selection
from silofit_common.design.terms import Cells, Level, Number, Term, put_term, take_term
from silofit_common.errors import InputError
from silofit_common.formula.expressions import parse_condition
from silofit_common.losses import LOSSES
from silofit_common.losses.loss import Loss
from silofit_common.results.model import OFFSET, ModelFile, TermRecord


def record_of(term: Term, mean: float, sd: float) -> TermRecord:
    column, level = term.reads[0]
    if isinstance(term, Number | Level):
        return TermRecord(column=column, level=level, mean=mean, sd=sd)
    return TermRecord(column=column, mean=mean, sd=sd, built=put_term(term))


def term_of(record: TermRecord) -> Term:
    if record.built:
        try:
            return take_term(record.built)
        except ValueError:
            raise InputError("The model has a term that is damaged, or that needs a newer silofit.") from None
    return Number(column=record.column) if record.level is None else Level(column=record.column, level=record.level)


def plan_of(model: ModelFile, only: Collection[str] | None = None) -> Plan:
    """A plan with a column for each of the model's coefficients, or for `only` those, in the data's own units."""
    records = [record for name, record in model.terms.items() if only is None or name in only]
    terms = tuple(map(term_of, records))
    columns = tuple(dict.fromkeys(column for term in terms for column, _ in term.reads))
    levels = {column: tuple(model.levels[column]) for column in columns if column in model.levels}
    selection = Selection(
        target=None,
        features=columns,
        categorical=tuple(levels),
        derived=tuple((name, tree) for name, tree in model.derived.items() if name in (*columns, OFFSET)),
        cleaning=Cleaning.of(model.job.items()),
        match_ids=model.job.get("match_ids", "strict"),
        missing="mean" if model.job.get("missing") == "mean" else "drop",
    )
    return Plan.unscaled(selection, terms, levels).but(fill=np.array([each.mean for each in records]), intercept=False)


def selection_of(model: ModelFile) -> Selection:
    """The rows that the model's own job would use."""
    selection, where = plan_of(model).selection, model.job.get("where")
    return selection.but(
        target=model.target,
        derived=tuple(model.derived.items()),
        where=parse_condition(where) if where else None,
        weights=model.job.get("weights"),
        domain=model_loss(model).domain,
    )


def model_loss(model: ModelFile) -> type[Loss]:
    return LOSSES.get(f"{model.job.get('family', 'gaussian')}-{model.link}") or LOSSES["mse"]


def in_empty_cells(model: ModelFile, cells: Cells, features: Collection[str]) -> Flags:
    found = np.zeros(len(cells), bool)
    for term in map(term_of, model.empty_cells.values()):
        if all(column in features for column, _ in term.reads):
            found |= np.abs(term.values(cells)) > 0
    return found
